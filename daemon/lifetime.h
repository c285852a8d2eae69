/* When the daemon ends: on a signal, or for a private one, with its trainer.
 *
 * A private daemon ignores the signals that Slurm and terminals send to a whole job, since that is just when
 * the trainer wants to save. It watches a socket pair and a pidfd instead: a forked child could keep the
 * pair open, and PR_SET_PDEATHSIG would fire when the spawning thread ends. Loop thread only. */
#pragma once

#include "proto/status.h"

#include <stdbool.h>
#include <uv.h>

struct lifetime {
    uv_signal_t signals[2];
    uv_poll_t polls[2];
    size_t signal_count, poll_count;
    int pidfd;
};

/* Sets signals, descriptors and limits. Call before anything else is opened. */
void lifetime_prepare_process(bool is_private);

/* From now on, uv_stop() is called when the daemon should end. */
void lifetime_init(struct lifetime *lifetime, uv_loop_t *loop, bool is_private);
void lifetime_fini(struct lifetime *lifetime);

/* Tells the trainer of a private daemon the endpoint, or why there is none. */
void lifetime_tell_parent(enum status status, const char *text);
