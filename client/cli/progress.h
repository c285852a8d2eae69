/* A progress bar on stderr, shown only on a terminal and only once a transfer has lasted a while. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct progress {
    uint64_t started_ms, drawn_ms;
    bool visible;
};

/* As polyak_fetch_options.progress, with a zeroed struct progress for its context. */
void progress_update(void *context, uint64_t done_bytes, uint64_t total_bytes);
/* Wipes the bar, if there is one. */
void progress_end(struct progress *progress);
