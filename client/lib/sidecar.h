/* A private daemon: a child in a session of its own, tied to this process by a socket pair. */
#pragma once

#include "proto/local.h"

#include <sys/types.h>

struct sidecar {
    pid_t pid; /* 0 if there is none */
    int fd;
    char endpoint[MAX_ENDPOINT_BYTES + 1];
};

/* Starts `command`, and waits until it listens. On failure there is nothing to undo. */
enum status sidecar_init(struct sidecar *sidecar, const char *const *command, uint64_t timeout_ms,
                         struct error *err);
/* Returns once the daemon has ended and its files are gone. Accepts a zeroed sidecar. */
void sidecar_fini(struct sidecar *sidecar);
