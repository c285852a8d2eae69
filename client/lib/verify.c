/* What needs no daemon: checking saved folders, and making keys. */
#include "client/lib/client.h"
#include "proto/jsonx.h"
#include "proto/keys.h"
#include "proto/saved.h"
#include "proto/state_dir.h"

#include <unistd.h>

static enum status check_file(const char *folder, json_t *entry, struct error *err)
{
    struct tensor_file file;
    TRY(saved_open_file(folder, entry, &file, err));
    tensor_file_fini(&file);
    return STATUS_OK;
}

static enum status check_save(const char *folder, json_t *body, int64_t *step, struct error *err)
{
    struct averages averages;
    struct ledger ledger;
    TRY(saved_to_ledger(body, &averages, &ledger, err));
    *step = ledger_folded_step(&ledger, &averages);
    for (size_t i = 0; i < averages.count; i++)
        if (ledger.clocks[i].fill != FILL_EMPTY)
            TRY(check_file(folder, json_object_get(json_object_get(body, "files"), averages.items[i].name),
                           err));
    json_t *once = json_object_get(body, "once");
    return once ? check_file(folder, once, err) : STATUS_OK;
}

static bool has_entry(const char *folder, const char *name)
{
    struct path path;
    struct error ignored;
    return path_join(&path, folder, name, &ignored) == STATUS_OK && access(path.chars, F_OK) == 0;
}

static enum status add_save(json_t **results, const char *folder, struct error *err)
{
    json_t *body;
    int64_t step = NO_STEP;
    enum status status = saved_read_manifest(folder, &body, err);
    if (status == STATUS_OK)
        status = check_save(folder, body, &step, err);
    json_decref(body);
    /* The manifest is written last: without one, the daemon was killed in the middle, or is still at it. */
    const char *verdict = status == STATUS_OK                ? "ok"
                          : has_entry(folder, MANIFEST_NAME) ? "damaged"
                                                             : "unfinished";
    jsonx_append(results,
                 json_pack("{s:o, s:s, s:o, s:s?}", "folder", jsonx_text(folder), "verdict", verdict, "step",
                           jsonx_step(step), "error", *verdict == 'd' ? err->message : NULL));
    return status == STATUS_NO_MEMORY ? status : STATUS_OK;
}

static enum status add_run(void *results, const char *run_folder, struct error *err)
{
    for (uint64_t number = UINT64_MAX;; number--) {
        struct path folder;
        TRY(state_dir_newest_checkpoint(run_folder, number, &number, err));
        if (number == 0)
            return STATUS_OK;
        TRY(state_dir_checkpoint_folder(&folder, run_folder, number, err));
        TRY(add_save(results, folder.chars, err));
    }
}

static enum status verify(const char *folder, json_t **results, struct error *err)
{
    if (access(folder, R_OK | X_OK) != 0)
        return error_errno(err, "read", folder);
    if (has_entry(folder, MANIFEST_NAME))
        return add_save(results, folder, err);
    TRY(has_entry(folder, RUNS_FOLDER) ? state_dir_each_run(folder, add_run, results, err)
                                       : add_run(results, folder, err));
    if (*results && json_array_size(*results) == 0)
        return error_set(err, STATUS_NOT_FOUND, "'%s' holds no save and no checkpoint", folder);
    return STATUS_OK;
}

enum polyak_status polyak_verify(const char *folder, char **json)
{
    json_t *results = json_array();
    *json = NULL;
    enum status status = verify(folder, &results, api_error());
    if (status == STATUS_OK)
        return api_result(client_dump_json(results, json, api_error()));
    json_decref(results);
    return api_result(status);
}

enum polyak_status polyak_keygen(const char *name)
{
    return api_result(key_generate(name, api_error()));
}
