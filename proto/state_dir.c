#include "proto/state_dir.h"

#include "proto/digest.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECKPOINT_PREFIX "checkpoint-"
#define NUMBER_DIGITS 10

/* A file name ends at 255 bytes. */
#define MAX_SPELLED_BYTES 200

enum status state_dir_run_folder(struct path *folder, const char *state_dir, const char *run,
                                 struct error *err)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    char name[256] = RUNS_FOLDER "/";
    const char *at = run;
    for (; *at && strlen(name) < MAX_SPELLED_BYTES; at++) {
        if (strchr(plain, *at) && (at > run || !strchr(".-", *at)))
            text_append(name, sizeof name, "%c", *at);
        else
            text_append(name, sizeof name, "%%%02X", (unsigned char)*at);
    }
    if (*at)
        text_append(name, sizeof name, "~%s", digest_text(digest_bytes(run, strlen(run), 0)).chars);
    return path_join(folder, state_dir, name, err);
}

enum status state_dir_each_run(const char *state_dir,
                               enum status (*visit)(void *context, const char *folder, struct error *err),
                               void *context, struct error *err)
{
    struct path runs;
    struct dirent **entries;
    TRY(path_join(&runs, state_dir, RUNS_FOLDER, err));
    int count = scandir(runs.chars, &entries, NULL, alphasort);
    if (count < 0)
        return errno == ENOENT ? STATUS_OK : error_errno(err, "read", runs.chars);
    enum status status = STATUS_OK;
    for (int i = 0; i < count; free(entries[i++])) {
        struct path folder;
        if (status == STATUS_OK && entries[i]->d_name[0] != '.' &&
            (status = path_join(&folder, runs.chars, entries[i]->d_name, err)) == STATUS_OK)
            status = visit(context, folder.chars, err);
    }
    free(entries);
    return status;
}

enum status state_dir_checkpoint_folder(struct path *folder, const char *run_folder, uint64_t number,
                                        struct error *err)
{
    char name[64];
    snprintf(name, sizeof name, CHECKPOINT_PREFIX "%0*" PRIu64, NUMBER_DIGITS, number);
    return path_join(folder, run_folder, name, err);
}

enum status state_dir_newest_checkpoint(const char *run_folder, uint64_t limit, uint64_t *number,
                                        struct error *err)
{
    *number = 0;
    DIR *folder = opendir(run_folder);
    if (!folder)
        return errno == ENOENT || errno == ENOTDIR ? STATUS_OK : error_errno(err, "read", run_folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        const char *digits = entry->d_name + strlen(CHECKPOINT_PREFIX);
        if (strncmp(entry->d_name, CHECKPOINT_PREFIX, strlen(CHECKPOINT_PREFIX)) != 0 ||
            strspn(digits, "0123456789") != NUMBER_DIGITS || digits[NUMBER_DIGITS])
            continue;
        uint64_t found = strtoull(digits, NULL, 10);
        *number = found <= limit && found > *number ? found : *number;
    }
    closedir(folder);
    return STATUS_OK;
}
