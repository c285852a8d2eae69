/* Beginning a new timeline: the one way in which a reset, a load or a set reaches the daemon. */
#include "client/lib/run.h"
#include "client/lib/transfer.h"

static enum status overwrite(struct polyak_run *run, struct upload *uploads, size_t count,
                             struct patience *patience, struct error *err)
{
    Polyak__Load load = POLYAK__LOAD__INIT;
    load.timeline = run->timeline;
    for (size_t i = 0; i < count; i++) {
        load.parts |= 1U << uploads[i].target;
        uploads[i].timeline = run->timeline;
    }
    TRY(link_call(run->link, REQUEST(LOAD, load, &load), NULL, NULL, patience, err));
    for (size_t i = 0; i < count; i++)
        TRY(transfer_upload(run->link, &uploads[i], patience, err));
    return STATUS_OK;
}

static enum status switch_timeline(struct polyak_run *run, const struct ledger *ledger, struct call *call,
                                   const struct patience *patience, struct error *err)
{
    struct wire_ledger storage;
    Polyak__Restart restart = POLYAK__RESTART__INIT;
    restart.timeline = run->timeline;
    restart.ledger = wire_from_ledger(&storage, ledger, &run->averages);
    /* Not to be interrupted: the writer must know which timeline it is on. */
    struct patience firm = patience_start(patience->timeout_ms, NULL);
    struct ledger echoed;
    TRY(link_call(run->link, REQUEST(RESTART, restart, &restart), NULL, call, &firm, err));
    return run_read_timeline(run, call, &echoed, err);
}

enum status run_restart(struct polyak_run *run, const struct ledger *ledger, struct upload *uploads,
                        size_t count, struct patience *patience, struct error *err)
{
    if (count > 0)
        TRY(overwrite(run, uploads, count, patience, err));
    struct call call = {0};
    enum status status = switch_timeline(run, ledger, &call, patience, err);
    pthread_mutex_lock(&run->link->lock);
    if (status == STATUS_OK) {
        run->timeline = call.reply->timeline->timeline;
        run->schedule = ledger->schedule;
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
    return run_restart(run, &ledger, NULL, 0, &patience, err);
}

enum polyak_status polyak_run_reset(struct polyak_run *run, const char *average, bool keep)
{
    return api_result(reset(run, average, keep, api_error()));
}
