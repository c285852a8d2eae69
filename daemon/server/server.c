#include "daemon/server/server.h"

#include "daemon/server/handoff.h"
#include "daemon/server/run.h"
#include "proto/host.h"
#include "proto/ipc.h"

/* The precision of every deadline in the daemon. */
#define TICK_MS 100

static void on_tick(uv_timer_t *timer)
{
    struct server *server = timer->data;
    http_tick(&server->http);
    handoffs_expire(server);
    sessions_expire(server);
    reads_answer(server);
    /* Backwards, since a run may remove itself. */
    for (size_t i = server->run_count; i-- > 0;)
        run_advance(server->runs[i]);
}

static enum status listen_everywhere(struct server *server, struct error *err)
{
    const struct options *options = server->options;
    bool local = false;
    for (size_t i = 0; i < options->listen_count; i++)
        local |= endpoint_path(options->listen[i]) != NULL;
    ipc_sweep();
    /* A private daemon's own socket is the first, whatever else it is given. */
    if (options->is_private || !local)
        TRY(listener_init(&server->listeners[server->listener_count++], server, NULL, err));
    for (size_t i = 0; i < options->listen_count; i++)
        TRY(listener_init(&server->listeners[server->listener_count++], server, options->listen[i], err));
    return STATUS_OK;
}

enum status server_init(struct server *server, uv_loop_t *loop, const struct options *options,
                        const struct kernels *kernels, struct error *err)
{
    *server = (struct server){
        .options = options,
        .kernels = kernels,
        .epoch = host_random(),
        .loop = loop,
        .budget = {.limit_bytes = options->max_memory_bytes},
    };
    uv_timer_init(loop, &server->tick);
    server->tick.data = server;
    uv_timer_start(&server->tick, on_tick, TICK_MS, TICK_MS);
    TRY(pool_init(&server->pool, loop, options->thread_count, err));
    TRY(store_init(&server->store, options->state_dir, err));
    if (options->metrics)
        TRY(http_init(&server->http, server, options->metrics, err));
    TRY(transport_init(&server->transport, server, err));
    return listen_everywhere(server, err);
}

void server_stop(struct server *server)
{
    uv_close((uv_handle_t *)&server->tick, NULL);
    while (server->session_count > 0)
        session_free(server->sessions[0]);
    while (server->run_count > 0)
        run_remove(server->runs[0]);
    while (server->handoffs)
        handoff_free(server->handoffs);
    http_fini(&server->http);
    transport_fini(&server->transport);
    for (size_t i = 0; i < server->listener_count; i++)
        listener_fini(&server->listeners[i]);
}

void server_fini(struct server *server)
{
    pool_fini(&server->pool);
    store_fini(&server->store);
    REQUIRE(server->budget.used_bytes == 0);
}
