/* What happens to a snapshot after the caller commits it: the push, the commit and the acknowledgement. */
#include "client/lib/run.h"
#include "client/lib/transfer.h"
#include "proto/host.h"
#include "proto/text.h"

#include <inttypes.h>
#include <string.h>

static bool is_committed(const struct slot *slot)
{
    return slot->stage == SLOT_QUEUED || slot->stage == SLOT_SENT;
}

static bool unfolded_locked(const struct polyak_run *run, int64_t *first, int64_t *last, uint64_t *count)
{
    *count = 0;
    for (const struct slot *slot = run->slots; slot < run->slots + run->slot_count; slot++) {
        if (!is_committed(slot) || slot->seed)
            continue;
        *first = *count == 0 || slot->schedule.step < *first ? slot->schedule.step : *first;
        *last = *count == 0 || slot->schedule.step > *last ? slot->schedule.step : *last;
        ++*count;
    }
    return *count > 0;
}

bool polyak_run_unfolded(struct polyak_run *run, int64_t *first, int64_t *last)
{
    uint64_t count;
    if (client_is_forked(run->client))
        return false;
    pthread_mutex_lock(&run->link->lock);
    bool any = unfolded_locked(run, first, last, &count);
    pthread_mutex_unlock(&run->link->lock);
    return any;
}

void run_fail_locked(struct polyak_run *run, const struct error *cause)
{
    if (run->failure.status != STATUS_OK)
        return;
    int64_t first;
    int64_t last;
    error_format(&run->failure, cause->status, "run '%s' cannot go on: %s", run->name, cause->message);
    if (unfolded_locked(run, &first, &last, &run->lost))
        text_append(run->failure.message, sizeof run->failure.message,
                    "; steps %" PRId64 " to %" PRId64 " may not have been folded", first, last);
    text_append(run->failure.message, sizeof run->failure.message, "; attach again, and load a saved state");
    pthread_cond_broadcast(&run->link->changed);
}

enum status run_check_locked(struct polyak_run *run, struct error *err)
{
    if (run->link->session != run->session)
        run_fail_locked(run, &run->link->loss);
    if (run->failure.status != STATUS_OK)
        *err = run->failure;
    return run->failure.status;
}

static void on_folded(struct call *call, void *context)
{
    struct slot *slot = context;
    struct polyak_run *run = slot->run;
    struct error err;
    if (call_result_locked(run->link, call, &err) != STATUS_OK) {
        run_fail_locked(run, &err);
        return;
    }
    if (!slot->seed)
        run->folded_step = slot->schedule.step;
    slot->stage = SLOT_FREE;
    call_fini_locked(run->link, call);
}

static void send_commit_locked(struct slot *slot)
{
    struct polyak_run *run = slot->run;
    Polyak__Schedule schedule = wire_from_schedule(&slot->schedule, &run->averages);
    Polyak__Commit commit = POLYAK__COMMIT__INIT;
    commit.timeline = run->timeline;
    commit.slot = (uint32_t)(slot - run->slots);
    commit.due = slot->due;
    commit.seed = slot->seed;
    commit.schedule = &schedule;
    slot->stage = SLOT_SENT;
    slot->call = (struct call){.on_end = on_folded, .context = slot};
    struct error err;
    if (run_check_locked(run, &err) != STATUS_OK ||
        link_send_locked(run->link, REQUEST(COMMIT, commit, &commit), NULL, &slot->call, &err) != STATUS_OK)
        run_fail_locked(run, &err);
}

void keeper_queue_locked(struct slot *slot)
{
    slot->sequence = ++slot->run->sequence;
    slot->stage = SLOT_QUEUED;
    if (slot->run->shared)
        send_commit_locked(slot);
    else
        pthread_cond_broadcast(&slot->run->link->changed);
}

enum status keeper_report_locked(struct polyak_run *run, struct call *call, struct error *err)
{
    Polyak__Schedule schedule = wire_from_schedule(&run->schedule, &run->averages);
    Polyak__Report report = POLYAK__REPORT__INIT;
    report.timeline = run->timeline;
    report.schedule = &schedule;
    run->unreported = false;
    return link_send_locked(run->link, REQUEST(REPORT, report, &report), NULL, call, err);
}

static struct slot *oldest_queued(struct polyak_run *run)
{
    struct slot *oldest = NULL;
    for (struct slot *slot = run->slots; slot < run->slots + run->slot_count; slot++)
        if (slot->stage == SLOT_QUEUED && (!oldest || slot->sequence < oldest->sequence))
            oldest = slot;
    return oldest;
}

static enum status copy_from_slot(void *context, uint64_t offset, void *chunk, size_t bytes,
                                  struct error *err)
{
    (void)err;
    memcpy(chunk, ((const struct slot *)context)->memory + offset, bytes);
    return STATUS_OK;
}

/* Gives up the lock meanwhile. It has no timeout of its own: the caller's waits have. */
static void push_locked(struct polyak_run *run, struct slot *slot)
{
    struct upload upload = {
        true, run->timeline, (uint32_t)(slot - run->slots), run->placement.bytes, copy_from_slot, slot};
    struct patience patience = patience_start(FOREVER_MS, &run->stopping);
    struct error err;
    pthread_mutex_unlock(&run->link->lock);
    enum status status = transfer_upload(run->link, &upload, &patience, &err);
    pthread_mutex_lock(&run->link->lock);
    if (status == STATUS_OK)
        send_commit_locked(slot);
    else
        run_fail_locked(run, &err);
}

static void *keeper_main(void *argument)
{
    struct polyak_run *run = argument;
    struct error err;
    uint64_t report_ms = 0;
    pthread_mutex_lock(&run->link->lock);
    while (!run->stopping && run_check_locked(run, &err) == STATUS_OK) {
        recorder_send_locked(run);
        struct slot *slot = oldest_queued(run);
        if (slot) {
            push_locked(run, slot);
            continue;
        }
        /* Steps at which nothing is due are reported too, so that readers see the run move. */
        if (run->unreported && host_now_ms() >= report_ms && !run->link->outbox) {
            keeper_report_locked(run, NULL, &err);
            report_ms = host_now_ms() + KEEPER_TICK_MS;
        }
        link_sleep_locked(run->link, KEEPER_TICK_MS);
    }
    pthread_mutex_unlock(&run->link->lock);
    return NULL;
}

enum status keeper_start(struct polyak_run *run, struct error *err)
{
    pthread_mutex_lock(&run->link->lock);
    run->session = run->link->session;
    pthread_mutex_unlock(&run->link->lock);
    run->has_keeper = host_thread_start(&run->keeper, "polyak-keeper", keeper_main, run);
    return run->has_keeper ? STATUS_OK
                           : error_set(err, STATUS_LIMIT, "this process cannot start another thread");
}

void keeper_stop(struct polyak_run *run)
{
    if (!run->has_keeper)
        return;
    pthread_mutex_lock(&run->link->lock);
    run->stopping = true;
    pthread_cond_broadcast(&run->link->changed);
    pthread_mutex_unlock(&run->link->lock);
    pthread_join(run->keeper, NULL);
    run->has_keeper = false;
}
