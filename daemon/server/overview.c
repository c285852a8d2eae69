/* Requests about runs as wholes: Status and Remove. docs/cli.md describes the JSON. */
#include "daemon/server/request.h"
#include "daemon/server/run.h"
#include "daemon/system/log.h"
#include "proto/jsonx.h"
#include "proto/text.h"

#include <stdlib.h>
#include <unistd.h>

static const char *run_condition(const struct run *run)
{
    if (run->state.book.loading)
        return "loading";
    return run->closed ? "closed" : run_has_live_writer(run) ? "running" : "abandoned";
}

static json_t *describe_averages(const struct run *run)
{
    json_t *averages = json_object();
    for (size_t i = 0; i < run->averages.count; i++) {
        const struct clock *clock = &run->state.book.ledger.clocks[i];
        jsonx_put(&averages, run->averages.items[i].name,
                  json_pack("{s:s, s:o, s:I}", "rule", run->averages.items[i].rule.text, "step",
                            jsonx_step(clock->step), "folds", (json_int_t)clock->folds));
    }
    return averages;
}

static json_t *describe_run(const struct run *run)
{
    const struct ledger *ledger = &run->state.book.ledger;
    json_t *object = json_pack("{s:s, s:s}", "name", run->name, "state", run_condition(run));
    jsonx_put(&object, "step", jsonx_step(ledger_folded_step(ledger, &run->averages)));
    jsonx_put(&object, "offered_step", jsonx_step(ledger->schedule.step));
    jsonx_put_count(&object, "timeline", run->state.book.timeline);
    jsonx_put_count(&object, "pending", run->slots.queued);
    jsonx_put_count(&object, "skipped", ledger->schedule.skipped);
    jsonx_put_count(&object, "rejected", ledger->schedule.rejected + run->refused);
    jsonx_put_count(&object, "tensors", run->layout.tensor_count);
    jsonx_put_count(&object, "snapshot_bytes", run->state.slot.bytes);
    jsonx_put_count(&object, "memory_bytes", run->charge.bytes + run->slots.charge.bytes);
    jsonx_put(&object, "averages", describe_averages(run));
    return object;
}

static json_t *describe_daemon(const struct server *server)
{
    json_t *listen = json_array();
    for (size_t i = 0; i < server->listener_count; i++)
        jsonx_append(&listen, jsonx_text(server->listeners[i].endpoint));
    json_t *object =
        json_pack("{s:s, s:i, s:b, s:o, s:s}", "version", POLYAK_VERSION_TEXT, "pid", (int)getpid(),
                  "private", server->options->is_private, "listen", listen, "kernels", server->kernels->name);
    jsonx_put_count(&object, "threads", server->pool.thread_count);
    jsonx_put_count(&object, "clients", server->session_count);
    jsonx_put_count(&object, "memory_bytes", server->budget.used_bytes);
    jsonx_put_count(&object, "max_memory_bytes", server->budget.limit_bytes);
    return object;
}

enum status handle_status(const struct request *request, struct error *err)
{
    const struct server *server = request->server;
    const char *name = request->message->status->run;
    struct run *only = NULL;
    if (*name)
        TRY(run_lookup(server, name, &only, err));
    json_t *runs = json_array();
    for (size_t i = 0; i < server->run_count; i++)
        if (!only || only == server->runs[i])
            jsonx_append(&runs, describe_run(server->runs[i]));
    return request_send_json(request,
                             json_pack("{s:o, s:o}", "daemon", describe_daemon(server), "runs", runs), err);
}

enum status handle_remove(const struct request *request, struct error *err)
{
    struct run *run;
    TRY(run_lookup(request->server, request->message->remove->run, &run, err));
    if (run_has_live_writer(run))
        return error_set(err, STATUS_IN_USE, "run '%s' still has a writer; end its trainer first", run->name);
    if (run->writer)
        session_free(run->writer);
    log_info("run '%s' removed", run->name);
    run_remove(run);
    return request_done(request);
}
