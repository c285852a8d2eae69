/* A version as a reader holds it. It remembers what was asked for, to ask again if it is taken away. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/transfer.h"
#include "proto/placement.h"

struct query {
    char run[MAX_NAME_BYTES + 1];
    char average[MAX_NAME_BYTES + 1];
    enum dtype floats;
    Polyak__Want want;
    int64_t step;
    uint64_t timeline;
    uint64_t watch;
    void (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
};

struct polyak_version {
    struct polyak_client *client;
    struct daemon *daemon;
    struct query query;
    struct query *watched; /* a watch's own query, which moves on to this version once it is read or freed */
    struct table *table;
    struct placement placement;
    Polyak__Label label;
    uint64_t read; /* 0 when the daemon holds nothing for it */
};

/* `options` receives the caller's, with defaults. */
enum status query_init(struct query *query, const char *run, const char *average,
                       const struct polyak_fetch_options *given, struct polyak_fetch_options *options,
                       struct error *err);

/* What the daemon said about a fetch that it could not serve yet. */
struct outlook {
    int64_t step;
    bool writer_alive;
};

/* Asks once; the daemon holds the request for up to `wait_ms`. STATUS_AGAIN comes with an outlook. */
enum status version_try(struct polyak_client *client, struct daemon *daemon, const struct query *query,
                        uint32_t wait_ms, struct polyak_version **version, struct outlook *outlook,
                        struct patience *patience, struct error *err);

/* Gives the version back to the daemon; `complete` if all of it was read. */
void version_release(struct polyak_version *version, bool complete);
/* Replaces a version that was lost, or read already, with the newest one of the same layout. */
enum status version_renew(struct polyak_version *version, struct patience *patience, struct error *err);

/* version_read.c */
/* Writes a safetensors file. A saved state has tied tensors once, and may hold shards. */
enum status version_write_file(struct polyak_version *version, const char *path, struct patience *patience,
                               struct error *err);
