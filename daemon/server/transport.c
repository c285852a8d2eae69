#include "daemon/server/transport.h"

#include "daemon/server/request.h"
#include "daemon/server/server.h"

#include <string.h>

/* Messages handled before timers and finished jobs get their turn. */
#define BATCH 16

static bool receive_one(struct transport *transport)
{
    zmq_msg_t frames[3];
    size_t count = wire_receive(transport->socket, frames, COUNT_OF(frames));
    struct peer peer = {.length = (uint8_t)zmq_msg_size(&frames[0])};
    memcpy(peer.bytes, zmq_msg_data(&frames[0]), peer.length);
    if (count > 0)
        request_dispatch(transport->server, &peer, &frames[1], &frames[2], count - 1);
    wire_close(frames, COUNT_OF(frames));
    return count > 0;
}

static void drain(struct transport *transport)
{
    for (int i = 0; i < BATCH && receive_one(transport);)
        i++;
}

static void on_readable(uv_poll_t *handle, int status, int events)
{
    (void)status;
    (void)events;
    drain(handle->data);
}

static void on_idle(uv_idle_t *handle)
{
    drain(handle->data);
}

/* ZMQ_FD is edge-triggered, and any send may swallow the edge, so ask again just before sleeping. */
static void on_before_sleep(uv_prepare_t *handle)
{
    struct transport *transport = handle->data;
    int events = ZMQ_POLLIN;
    size_t size = sizeof events;
    zmq_getsockopt(transport->socket, ZMQ_EVENTS, &events, &size);
    if (events & ZMQ_POLLIN)
        uv_idle_start(&transport->stay_awake, on_idle);
    else
        uv_idle_stop(&transport->stay_awake);
}

enum status transport_init(struct transport *transport, struct server *server, struct error *err)
{
    *transport = (struct transport){.server = server, .context = zmq_ctx_new()};
    transport->socket = transport->context ? zmq_socket(transport->context, ZMQ_ROUTER) : NULL;
    int fd;
    size_t size = sizeof fd;
    if (!transport->socket || !wire_configure(transport->socket) ||
        zmq_getsockopt(transport->socket, ZMQ_FD, &fd, &size) != 0 ||
        uv_poll_init(server->loop, &transport->poll, fd) != 0)
        return error_errno(err, "open a socket of", "ZeroMQ");
    uv_prepare_init(server->loop, &transport->before_sleep);
    uv_idle_init(server->loop, &transport->stay_awake);
    transport->poll.data = transport->before_sleep.data = transport->stay_awake.data = transport;
    uv_poll_start(&transport->poll, UV_READABLE, on_readable);
    uv_prepare_start(&transport->before_sleep, on_before_sleep);
    transport->watching = true;
    return STATUS_OK;
}

void transport_fini(struct transport *transport)
{
    if (transport->watching) {
        uv_close((uv_handle_t *)&transport->poll, NULL);
        uv_close((uv_handle_t *)&transport->before_sleep, NULL);
        uv_close((uv_handle_t *)&transport->stay_awake, NULL);
    }
    if (transport->socket)
        zmq_close(transport->socket);
    if (transport->context)
        zmq_ctx_term(transport->context);
    transport->socket = transport->context = NULL;
}

void transport_send(struct transport *transport, const struct peer *peer, const Polyak__Reply *reply,
                    zmq_msg_t *bulk)
{
    zmq_msg_t frames[3];
    for (size_t i = 0; i < COUNT_OF(frames); i++)
        zmq_msg_init(&frames[i]);
    if (bulk)
        zmq_msg_move(&frames[2], bulk);
    if (wire_frame(&frames[0], peer->bytes, peer->length) && wire_pack(&frames[1], &reply->base))
        wire_send(transport->socket, frames, bulk ? 3 : 2);
    wire_close(frames, COUNT_OF(frames));
}
