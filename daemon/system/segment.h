/* A block of shared memory: a memfd, sealed against shrinking and growing, and its mapping.
 *
 * A memfd has no name to leak and no /dev/shm to fill, and the seals rule out SIGBUS. Loop thread only,
 * except where a function says. */
#pragma once

#include "daemon/system/pool.h"

struct segment {
    uint64_t id; /* what clients ask for it by; 0 if there is no segment */
    int fd;
    char *memory;
    uint64_t bytes;
};

/* With `read_only`, `fd` lets its holder read and nothing else. Pages are taken when first touched. */
enum status segment_init(struct segment *segment, const char *name, uint64_t bytes, bool read_only,
                         struct error *err);

/* Takes the pages of one of `lane_count` shares now, so that the first pass does not. False if the host
 * has none. Any thread. */
bool segment_populate(const struct segment *segment, size_t lane, size_t lane_count);

/* Giving back gigabytes takes seconds, so a worker does it. Accepts a zeroed segment. */
void segment_fini(struct segment *segment, struct pool *pool);
