/* The ZeroMQ ROUTER socket inside the libuv loop. */
#pragma once

#include "proto/wire.h"

#include <uv.h>

struct server;

/* ZeroMQ's name for one connection. */
struct peer {
    uint8_t bytes[255];
    uint8_t length;
};

struct transport {
    struct server *server;
    void *context;
    void *socket;
    bool watching;
    uv_poll_t poll;
    uv_prepare_t before_sleep;
    uv_idle_t stay_awake;
};

/* Messages go to request_dispatch(). Call transport_fini() whatever the result. */
enum status transport_init(struct transport *transport, struct server *server, struct error *err);
/* Accepts a zeroed transport. */
void transport_fini(struct transport *transport);

/* Never waits: a peer that is gone, or that has stopped reading, loses the reply. `bulk` may be NULL, and
 * is consumed. */
void transport_send(struct transport *transport, const struct peer *peer, const Polyak__Reply *reply,
                    zmq_msg_t *bulk);
