#include "daemon/server/run.h"

#include "daemon/server/request.h"
#include "daemon/system/log.h"
#include "proto/host.h"
#include "proto/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t slots_bytes(const struct run *run, uint32_t count)
{
    return count * slot_stride(run->state.slot.bytes);
}

static enum status reserve(struct run *run, uint32_t slot_count, struct error *err)
{
    state_init(&run->state, &run->layout, &run->averages);
    uint64_t bytes = run->state.bytes + versions_plan(run);
    /* Try the whole sum first, so that a refusal tells all that the run needs. */
    TRY(charge_init(&run->charge, &run->server->budget, bytes + slots_bytes(run, slot_count), err));
    charge_fini(&run->charge);
    TRY(charge_init(&run->charge, &run->server->budget, bytes, err));
    TRY(wire_pack_table(&run->table, &run->layout, err));
    TRY(segment_init(&run->state_segment, "polyak-state", run->state.bytes, false, err));
    state_format(&run->state, run->state_segment.memory);
    return metering_init(run, err);
}

enum status run_new(struct server *server, const char *name, struct layout *layout,
                    const struct averages *averages, uint32_t slot_count, struct run **run, struct error *err)
{
    struct run *made = server->run_count < MAX_RUNS ? calloc(1, sizeof *made) : NULL;
    if (!made) {
        layout_fini(layout);
        if (server->run_count < MAX_RUNS)
            return error_no_memory(err);
        return error_set(err, STATUS_LIMIT, "the daemon has %d runs, which is the limit; use 'polyak rm'",
                         MAX_RUNS);
    }
    made->server = server;
    snprintf(made->name, sizeof made->name, "%s", name);
    made->layout = *layout;
    made->averages = *averages;
    made->table_id = host_random();
    zmq_msg_init(&made->table);
    server->runs[server->run_count++] = made;
    enum status status = reserve(made, slot_count, err);
    if (status != STATUS_OK)
        run_remove(made);
    *run = status == STATUS_OK ? made : NULL;
    return status;
}

void run_remove(struct run *run)
{
    struct server *server = run->server;
    REQUIRE(!run->writer);
    if (!run->removed) {
        size_t index = 0;
        while (server->runs[index] != run)
            index++;
        server->run_count--;
        memmove(&server->runs[index], &server->runs[index + 1],
                (server->run_count - index) * sizeof(struct run *));
        run->removed = true;
        for (size_t i = 0; i < VERSION_COUNT; i++)
            reads_evict(server, &run->versions[i]);
    }
    if (run->busy)
        return;
    for (size_t i = 0; i < VERSION_COUNT; i++)
        segment_fini(&run->versions[i].segment, &server->pool);
    run_drop_slots(run);
    segment_fini(&run->state_segment, &server->pool);
    charge_fini(&run->charge);
    metering_fini(&run->metering);
    zmq_msg_close(&run->table);
    layout_fini(&run->layout);
    free(run);
}

struct run *run_find(const struct server *server, const char *name)
{
    for (size_t i = 0; i < server->run_count; i++)
        if (strcmp(server->runs[i]->name, name) == 0)
            return server->runs[i];
    return NULL;
}

enum status run_lookup(const struct server *server, const char *name, struct run **run, struct error *err)
{
    TRY(name_check("a run", name, err));
    *run = run_find(server, name);
    if (*run)
        return STATUS_OK;
    char known[1024] = "";
    for (size_t i = 0; i < server->run_count; i++)
        text_append(known, sizeof known, "%s'%s'", i ? ", " : "", server->runs[i]->name);
    return error_set(err, STATUS_NOT_FOUND, "there is no run '%s'; the daemon has %s", name,
                     *known ? known : "none");
}

enum status run_make_slots(struct run *run, uint32_t count, struct error *err)
{
    struct slots *slots = &run->slots;
    REQUIRE(!slots->segment.id);
    enum status status = charge_init(&slots->charge, &run->server->budget, slots_bytes(run, count), err);
    if (status == STATUS_OK)
        status = segment_init(&slots->segment, "polyak-slots", slots_bytes(run, count), false, err);
    slots->count = count;
    if (status != STATUS_OK)
        run_drop_slots(run);
    return status;
}

void run_drop_slots(struct run *run)
{
    segment_fini(&run->slots.segment, &run->server->pool);
    charge_fini(&run->slots.charge);
    run->slots = (struct slots){0};
}

bool run_has_live_writer(const struct run *run)
{
    return run->writer && session_silence_ms(run->writer) <= LEASE_MS;
}

void run_lose_writer(struct run *run)
{
    if (!run->closed)
        log_info("run '%s' lost its writer at step %" PRId64, run->name,
                 run->state.book.ledger.schedule.step);
    run->writer->run = NULL;
    run->writer = NULL;
    run->attaching.active = run->closing.active = false;
}

enum status run_check_timeline(const struct run *run, uint64_t timeline, struct error *err)
{
    if (run->attaching.active || run->closing.active)
        return error_set(err, STATUS_INVALID, "run '%s' is still attaching, or already closing", run->name);
    if (timeline != run->state.book.timeline)
        return error_set(err, STATUS_STALE,
                         "the message is from timeline %" PRIu64 ", but run '%s' is on %" PRIu64, timeline,
                         run->name, run->state.book.timeline);
    return STATUS_OK;
}

void run_send_timeline(const struct run *run, uint64_t id)
{
    struct wire_ledger storage;
    Polyak__Timeline timeline = POLYAK__TIMELINE__INIT;
    timeline.timeline = run->state.book.timeline;
    timeline.ledger = wire_from_ledger(&storage, &run->state.book.ledger, &run->averages);
    timeline.loading = run->state.book.loading != 0;
    timeline.slots_segment = run->slots.segment.id;
    timeline.state_segment = run->state_segment.id;
    Polyak__Reply reply = reply_for(NULL);
    reply.body_case = POLYAK__REPLY__BODY_TIMELINE;
    reply.timeline = &timeline;
    session_send(run->writer, id, &reply, NULL);
}
