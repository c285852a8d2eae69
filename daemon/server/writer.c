/* A writer's coming and going: Attach, Report and Close. */
#include "daemon/server/request.h"
#include "daemon/server/run.h"
#include "daemon/system/log.h"
#include "proto/text.h"

#include <inttypes.h>

static enum status read_averages(struct averages *averages, const Polyak__Attach *attach, struct error *err)
{
    TRY(name_check("a run", attach->run, err));
    if (attach->slots < 1 || attach->slots > MAX_SLOTS)
        return error_set(err, STATUS_INVALID, "slots must be from 1 to %d, not %" PRIu32, MAX_SLOTS,
                         attach->slots);
    if (attach->n_averages == 0)
        return error_set(err, STATUS_INVALID, "a run needs at least one average");
    averages->count = 0;
    for (size_t i = 0; i < attach->n_averages; i++)
        TRY(averages_add(averages, attach->averages[i]->name, attach->averages[i]->rule, err));
    return STATUS_OK;
}

static enum status check_vacant(const struct run *run, struct error *err)
{
    if (!run_has_live_writer(run))
        return STATUS_OK;
    /* One that has missed two pings has probably died, and its lease will soon say so. */
    bool fading = run->closed || session_silence_ms(run->writer) > UINT64_C(2) * PING_MS;
    return error_set(err, fading ? STATUS_AGAIN : STATUS_IN_USE,
                     "it already has a writer; close that one, or choose another name");
}

static enum status take_over(struct run *run, const struct layout *layout, const struct averages *averages,
                             struct error *err)
{
    TRY(check_vacant(run, err));
    if (layout_compare(&run->layout, layout, err) != STATUS_OK ||
        averages_compare(&run->averages, averages, err) != STATUS_OK)
        return error_set(
            err, STATUS_MISMATCH,
            "it exists with other contents: %s; choose another name, or remove it with 'polyak rm'",
            err->message);
    TRY(run_check_idle(run, err));
    if (run->writer)
        session_free(run->writer);
    run_drop_slots(run);
    return STATUS_OK;
}

static enum status find_or_make(const struct request *request, struct run **run, struct error *err)
{
    const Polyak__Attach *attach = request->message->attach;
    struct averages averages;
    struct layout layout;
    TRY(read_averages(&averages, attach, err));
    TRY(wire_unpack_table(&layout, zmq_msg_data(request->bulk), zmq_msg_size(request->bulk), err));
    *run = run_find(request->server, attach->run);
    if (!*run)
        return run_new(request->server, attach->run, &layout, &averages, attach->slots, run, err);
    enum status status = take_over(*run, &layout, &averages, err);
    layout_fini(&layout);
    return status;
}

/* A run whose first attach failed was never there. */
static void remove_if_unused(struct run *run)
{
    if (run->state.book.timeline == 0)
        run_remove(run);
}

enum status handle_attach(const struct request *request, struct error *err)
{
    const Polyak__Attach *attach = request->message->attach;
    if (request->run)
        return error_set(err, STATUS_INVALID,
                         "this client already writes run '%s'; connect again for another",
                         request->run->name);
    struct run *run;
    enum status status = find_or_make(request, &run, err);
    if (status == STATUS_OK && (status = run_make_slots(run, attach->slots, err)) != STATUS_OK)
        remove_if_unused(run);
    if (status != STATUS_OK)
        return error_set(err, status, "cannot attach run '%.255s': %s", attach->run, err->message);
    run->writer = request->session;
    run->writer->run = run;
    run->closed = false;
    run->attaching = (struct pending){true, request->message->id};
    run_populate(run);
    return STATUS_OK;
}

void writer_attached(struct run *run, bool populated)
{
    if (run->writer && !populated) {
        struct error err;
        error_format(&err, STATUS_NO_MEMORY, "cannot attach run '%s': the daemon's host ran out of memory",
                     run->name);
        session_answer(run->writer, run->attaching.request, &err);
        run_lose_writer(run);
    }
    if (!run->writer) {
        remove_if_unused(run);
        return;
    }
    run->attaching.active = false;
    state_inherit(&run->state);
    board_inherit(run->metering.board);
    metering_cancel_load(&run->metering);
    metering_begin_timeline(run);
    run_send_timeline(run, run->attaching.request);
    log_info("run '%s' attached: %zu tensors, %zu averages, %s", run->name, run->layout.tensor_count,
             run->averages.count, size_text(run->charge.bytes + run->slots.charge.bytes).chars);
    run_advance(run);
}

enum status handle_report(const struct request *request, struct error *err)
{
    const Polyak__Report *report = request->message->report;
    struct run *run = request->run;
    struct schedule schedule;
    TRY(run_check_timeline(run, report->timeline, err));
    TRY(wire_to_schedule(&schedule, report->schedule, &run->averages, err));
    TRY(state_report(&run->state, &schedule, err));
    run_send_timeline(run, request->message->id);
    return STATUS_OK;
}

enum status handle_close(const struct request *request, struct error *err)
{
    struct run *run = request->run;
    TRY(run_check_timeline(run, run->state.book.timeline, err));
    run->closing = (struct pending){true, request->message->id};
    /* On a shared daemon the run stays, and watchers can take their time. */
    run->linger_ms = request->server->options->is_private ? request->message->close->linger_ms : 0;
    run_advance(run);
    return STATUS_OK;
}

void writer_finish_close(struct run *run)
{
    if (!run->closing.active || run->slots.queued > 0)
        return;
    uint64_t now_ms = uv_now(run->server->loop);
    if (!run->closed) {
        run->closed = true;
        run->closed_ms = now_ms;
        log_info("run '%s' closed at step %" PRId64, run->name, run->state.book.ledger.schedule.step);
        watches_announce_close(run);
        reads_answer_run(run);
    }
    uint64_t waited_ms = now_ms - run->closed_ms;
    bool expected = reads_are_moving(run) || (waited_ms < LINGER_MS && watches_lack_final(run));
    if (expected && waited_ms < run->linger_ms)
        return;
    session_answer(run->writer, run->closing.request, NULL);
    run_lose_writer(run);
}
