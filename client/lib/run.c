/* A run's life: attach, flush, status and close. */
#include "client/lib/run.h"

#include "proto/host.h"
#include "proto/jsonx.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define DEFAULT_SLOTS 2

enum status run_enter(struct polyak_run *run, struct patience *patience, struct error *err)
{
    TRY(client_enter(run->client, patience, err));
    if (run->closed)
        return error_set(err, STATUS_INVALID, "run '%s' is closed; attach again", run->name);
    if (run->open)
        return error_set(err, STATUS_INVALID, "run '%s' has a snapshot open", run->name);
    return STATUS_OK;
}

static enum status read_averages(struct polyak_run *run, const struct polyak_run_options *options,
                                 struct error *err)
{
    for (size_t i = 0; i < options->average_count; i++) {
        struct polyak_average average;
        TRY(api_read_struct(&average, sizeof average, options->averages, i, err));
        TRY(averages_add(&run->averages, average.name, average.rule, err));
    }
    if (options->shorthand)
        TRY(averages_add_shorthand(&run->averages, options->shorthand, err));
    if (run->averages.count == 0)
        return error_set(err, STATUS_INVALID, "a run needs at least one average");
    return STATUS_OK;
}

static enum status read_tensors(struct polyak_run *run, const struct polyak_run_options *options,
                                struct error *err)
{
    struct tensor_spec *specs;
    enum status status = api_read_tensors(options->tensors, options->tensor_count, &specs, err);
    if (status == STATUS_OK)
        status = layout_init(&run->layout, specs, options->tensor_count, err);
    free(specs);
    TRY(status);
    run->placement = placement_of_slot(&run->layout);
    run->needs_once = placement_of_once(&run->layout).bytes > 0;
    run->filled = calloc(run->layout.tensor_count, sizeof *run->filled);
    return run->filled ? pieces_init(&run->pieces, &run->layout, &run->placement, false, err)
                       : error_no_memory(err);
}

static enum status read_options(struct polyak_run *run, const struct polyak_run_options *given,
                                struct error *err)
{
    struct polyak_run_options options;
    TRY(api_read_struct(&options, sizeof options, given, 0, err));
    if (options.name) {
        TRY(name_check("a run", options.name, err));
        snprintf(run->name, sizeof run->name, "%s", options.name);
    } else {
        snprintf(run->name, sizeof run->name, "run-%08" PRIx32, (uint32_t)host_random());
    }
    if (options.slots > MAX_SLOTS)
        return error_set(err, STATUS_LIMIT, "slots must be from 1 to %d, not %" PRIu32, MAX_SLOTS,
                         options.slots);
    run->slot_count = options.slots ? options.slots : DEFAULT_SLOTS;
    run->skips = options.skip_when_busy;
    if (options.log_every > MAX_STEP)
        return error_set(err, STATUS_INVALID, "log_every must be from 1 to 2^53");
    run->recorder.log_every = options.log_every ? options.log_every : 1;
    TRY(read_averages(run, &options, err));
    return read_tensors(run, &options, err);
}

enum status run_read_timeline(const struct polyak_run *run, const struct call *call, struct ledger *ledger,
                              struct error *err)
{
    if (call->reply->body_case != POLYAK__REPLY__BODY_TIMELINE)
        return error_set(err, STATUS_PROTOCOL, "the daemon answered without a timeline");
    return wire_to_ledger(ledger, call->reply->timeline->ledger, &run->averages, err);
}

static enum status map_slots(struct polyak_run *run, uint64_t segment, struct patience *patience,
                             struct error *err)
{
    int fd = -1;
    run->shared = link_is_local(run->link);
    if (run->shared)
        TRY(link_get_segment(run->link, segment, &fd, patience, err));
    uint64_t stride = slot_stride(run->placement.bytes);
    enum status status = mapping_init(&run->slot_memory, fd, run->slot_count * stride, true, true, err);
    if (fd >= 0)
        close(fd);
    for (size_t i = 0; status == STATUS_OK && i < run->slot_count; i++)
        run->slots[i] = (struct slot){.run = run, .memory = run->slot_memory.memory + i * stride};
    return status;
}

static enum status take_up(struct polyak_run *run, const struct call *call, struct patience *patience,
                           struct error *err)
{
    struct ledger ledger;
    TRY(run_read_timeline(run, call, &ledger, err));
    run->timeline = call->reply->timeline->timeline;
    run->schedule = ledger.schedule;
    run->loading = call->reply->timeline->loading;
    run->folded_step = ledger_folded_step(&ledger, &run->averages);
    for (size_t i = 0; i < run->averages.count; i++)
        run->needs_seed |= run->averages.items[i].rule.seeded && ledger.schedule.phase == PHASE_FRESH;
    TRY(map_slots(run, call->reply->timeline->slots_segment, patience, err));
    return keeper_start(run, err);
}

static enum status send_attach(struct polyak_run *run, zmq_msg_t *table, struct patience *patience,
                               struct error *err)
{
    Polyak__Average averages[MAX_AVERAGES];
    Polyak__Average *pointers[MAX_AVERAGES];
    for (size_t i = 0; i < run->averages.count; i++) {
        polyak__average__init(pointers[i] = &averages[i]);
        averages[i].name = run->averages.items[i].name;
        averages[i].rule = run->averages.items[i].rule.text;
    }
    Polyak__Attach attach = POLYAK__ATTACH__INIT;
    attach.run = run->name;
    attach.averages = pointers;
    attach.n_averages = run->averages.count;
    attach.slots = (uint32_t)run->slot_count;

    struct call call = {0};
    TRY(link_connect(run->link, patience, err));
    enum status status = link_call(run->link, REQUEST(ATTACH, attach, &attach), table, &call, patience, err);
    if (status == STATUS_OK)
        status = take_up(run, &call, patience, err);
    call_fini(run->link, &call);
    return status;
}

static enum status attach(struct polyak_run *run, const struct polyak_run_options *options,
                          struct patience *patience, struct error *err)
{
    zmq_msg_t table;
    TRY(read_options(run, options, err));
    TRY(wire_pack_table(&table, &run->layout, err));
    enum status status = send_attach(run, &table, patience, err);
    zmq_msg_close(&table);
    return status;
}

static enum status run_new(struct polyak_client *client, const struct polyak_run_options *options,
                           struct polyak_run **run, struct error *err)
{
    struct patience patience;
    *run = NULL;
    TRY(client_enter(client, &patience, err));
    if (client->discovers || client->writes)
        return error_set(err, STATUS_INVALID,
                         "each run needs a client of its own, with an endpoint or a private daemon");
    struct polyak_run *made = calloc(1, sizeof *made);
    if (!made)
        return error_no_memory(err);
    made->client = client;
    made->link = client->daemons[0]->link;
    client->writes = true;
    enum status status = attach(made, options, &patience, err);
    if (status == STATUS_OK)
        *run = made;
    else
        polyak_run_free(made);
    return status;
}

enum polyak_status polyak_attach(struct polyak_client *client, const struct polyak_run_options *options,
                                 struct polyak_run **run)
{
    return api_result(run_new(client, options, run, api_error()));
}

void polyak_run_free(struct polyak_run *run)
{
    if (!run || client_is_forked(run->client))
        return;
    keeper_stop(run);
    /* The end of its session tells the daemon that the writer is gone. */
    if (!run->closed)
        link_disconnect(run->link);
    for (size_t i = 0; i < run->slot_count; i++)
        call_fini(run->link, &run->slots[i].call);
    recorder_fini(run);
    mapping_fini(&run->slot_memory);
    pieces_fini(&run->pieces);
    layout_fini(&run->layout);
    free(run->filled);
    run->client->writes = false;
    free(run);
}

const char *polyak_run_name(const struct polyak_run *run)
{
    return run->name;
}

static bool is_drained(const struct polyak_run *run)
{
    for (size_t i = 0; i < run->slot_count; i++)
        if (run->slots[i].stage != SLOT_FREE)
            return false;
    return true;
}

enum status run_drain(struct polyak_run *run, struct patience *patience, struct error *err)
{
    pthread_mutex_lock(&run->link->lock);
    enum status status;
    while ((status = run_check_locked(run, err)) == STATUS_OK && !is_drained(run))
        if ((status = link_wait_locked(run->link, patience, "a fold", err)) != STATUS_OK)
            break;
    pthread_mutex_unlock(&run->link->lock);
    return status;
}

enum status run_sync(struct polyak_run *run, struct ledger *ledger, struct patience *patience,
                     struct error *err)
{
    TRY(run_drain(run, patience, err));
    TRY(recorder_drain(run, patience, err));
    struct call call = {0};
    pthread_mutex_lock(&run->link->lock);
    enum status status = keeper_report_locked(run, &call, err);
    pthread_mutex_unlock(&run->link->lock);
    if (status == STATUS_OK)
        status = call_await(run->link, &call, patience, err);
    if (status == STATUS_OK)
        status = run_read_timeline(run, &call, ledger, err);
    call_fini(run->link, &call);
    return status;
}

static enum status flush(struct polyak_run *run, struct patience *patience, struct error *err)
{
    struct ledger ledger;
    TRY(run_enter(run, patience, err));
    return run_sync(run, &ledger, patience, err);
}

enum polyak_status polyak_run_flush(struct polyak_run *run)
{
    struct patience patience;
    return api_result(flush(run, &patience, api_error()));
}

static enum status close_run(struct polyak_run *run, struct error *err)
{
    struct patience patience;
    TRY(flush(run, &patience, err));
    run_end_meters(run);
    TRY(recorder_drain(run, &patience, err));
    keeper_stop(run);
    Polyak__Close close = POLYAK__CLOSE__INIT;
    close.linger_ms = (uint32_t)(patience.timeout_ms < MAX_WAIT_MS ? patience.timeout_ms : MAX_WAIT_MS);
    patience = patience_start(patience.timeout_ms + close.linger_ms, patience.interrupted);
    enum status status = link_call(run->link, REQUEST(CLOSE, close, &close), NULL, NULL, &patience, err);
    /* Whatever became of the request, this writer is done. */
    run->closed = true;
    if (status != STATUS_OK)
        link_disconnect(run->link);
    return status;
}

enum polyak_status polyak_run_close(struct polyak_run *run)
{
    return api_result(run->closed ? STATUS_OK : close_run(run, api_error()));
}

static json_t *describe_without_daemon(const struct polyak_run *run)
{
    json_t *about = json_pack("{s:s, s:s}", "name", run->name, "state", "disconnected");
    jsonx_put(&about, "step", jsonx_step(run->folded_step));
    jsonx_put(&about, "offered_step", jsonx_step(run->schedule.step));
    jsonx_put_count(&about, "skipped", run->schedule.skipped);
    jsonx_put_count(&about, "rejected", run->schedule.rejected);
    return about;
}

static enum status describe(struct polyak_run *run, char **text, struct error *err)
{
    struct patience patience;
    json_t *status = NULL;
    *text = NULL;
    enum status result = flush(run, &patience, err);
    if (result == STATUS_OK)
        TRY(daemon_status(run->client->daemons[0], run->name, &status, &patience, err));
    else if (result != STATUS_DISCONNECTED)
        return result;
    pthread_mutex_lock(&run->link->lock);
    json_t *about = status ? json_incref(json_array_get(json_object_get(status, "runs"), 0))
                           : describe_without_daemon(run);
    jsonx_put_count(&about, "lost", run->lost);
    pthread_mutex_unlock(&run->link->lock);
    if (status)
        jsonx_put(&about, "daemon", json_incref(json_object_get(status, "daemon")));
    json_decref(status);
    return client_dump_json(about, text, err);
}

enum polyak_status polyak_run_status(struct polyak_run *run, char **json)
{
    return api_result(describe(run, json, api_error()));
}
