/* Beginning a new timeline: the one way in which a reset, a load or a set reaches the daemon. */
#include "client/lib/run.h"
#include "client/lib/transfer.h"

#include <stdlib.h>
#include <string.h>

static enum status begin_load(struct polyak_run *run, const struct restart *restart,
                              struct patience *patience, struct error *err)
{
    Polyak__Load load = POLYAK__LOAD__INIT;
    load.timeline = run->timeline;
    load.strict = restart->strict;
    for (size_t i = 0; i < restart->upload_count; i++)
        load.parts |= 1U << restart->uploads[i].target;
    char *text = json_dumps(restart->meters, JSON_COMPACT | JSON_ENCODE_ANY);
    size_t bytes = text ? strlen(text) : 0;
    zmq_msg_t meters;
    bool made = (text || !restart->meters) && bytes <= MAX_BULK_BYTES && wire_frame(&meters, text, bytes);
    free(text);
    if (!made)
        return error_set(err, STATUS_NO_MEMORY, "there is no room for the saved meters");
    enum status status = link_call(run->link, REQUEST(LOAD, load, &load), &meters, NULL, patience, err);
    zmq_msg_close(&meters);
    /* A refusal has changed nothing, but a wait that was broken off may have. */
    run->loading |= status == STATUS_OK || status == STATUS_INTERRUPTED || status == STATUS_TIMEOUT;
    return status;
}

static enum status overwrite(struct polyak_run *run, const struct restart *restart, struct patience *patience,
                             struct error *err)
{
    TRY(begin_load(run, restart, patience, err));
    for (size_t i = 0; i < restart->upload_count; i++) {
        restart->uploads[i].timeline = run->timeline;
        TRY(transfer_upload(run->link, &restart->uploads[i], patience, err));
    }
    return STATUS_OK;
}

static enum status switch_timeline(struct polyak_run *run, const struct ledger *ledger, bool ends_load,
                                   struct call *call, const struct patience *patience, struct error *err)
{
    struct wire_ledger storage;
    Polyak__Restart restart = POLYAK__RESTART__INIT;
    restart.timeline = run->timeline;
    restart.ends_load = ends_load;
    restart.ledger = wire_from_ledger(&storage, ledger, &run->averages);
    /* Not to be interrupted: the writer must know which timeline it is on. */
    struct patience firm = patience_start(patience->timeout_ms, NULL);
    struct ledger echoed;
    TRY(link_call(run->link, REQUEST(RESTART, restart, &restart), NULL, call, &firm, err));
    return run_read_timeline(run, call, &echoed, err);
}

enum status run_restart(struct polyak_run *run, const struct restart *restart, struct patience *patience,
                        struct error *err)
{
    const struct ledger *ledger = restart->ledger;
    bool loads = restart->upload_count > 0 || restart->meters;
    if (loads)
        TRY(overwrite(run, restart, patience, err));
    struct call call = {0};
    enum status status = switch_timeline(run, ledger, loads, &call, patience, err);
    pthread_mutex_lock(&run->link->lock);
    if (status == STATUS_OK) {
        run->timeline = call.reply->timeline->timeline;
        run->schedule = ledger->schedule;
        run->loading = false;
        run->folded_step = ledger_folded_step(ledger, &run->averages);
    } else if (call.pending) {
        run_fail_locked(run, err);
    }
    call_fini_locked(run->link, &call);
    pthread_mutex_unlock(&run->link->lock);
    return status;
}

static enum status reset(struct polyak_run *run, const char *average, bool keep, struct error *err)
{
    struct patience patience;
    struct ledger ledger;
    size_t index = 0;
    TRY(run_enter(run, &patience, err));
    if (average)
        TRY(averages_find(&run->averages, run->name, average, &index, err));
    TRY(run_sync(run, &ledger, &patience, err));
    ledger_reset(&ledger, &run->averages, average ? 1U << index : averages_mask(&run->averages), keep);
    return run_restart(run, &(struct restart){.ledger = &ledger}, &patience, err);
}

enum polyak_status polyak_run_reset(struct polyak_run *run, const char *average, bool keep)
{
    return api_result(reset(run, average, keep, api_error()));
}
