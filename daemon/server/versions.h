/* A run's two version buffers. Readers of one version share a buffer.
 *
 * A buffer is made when first needed and then reused, since touching fresh shared memory costs many times
 * more than writing it again. It never passes to another run, whose readers may not see what it held. */
#pragma once

#include "daemon/average/freeze.h"
#include "daemon/system/segment.h"

#define VERSION_COUNT 2

struct run;

enum version_stage {
    VERSION_UNUSED,
    VERSION_FREEZING,
    VERSION_FROZEN
};

struct version {
    struct segment segment; /* a version_head, then the values */
    uint64_t extra_bytes;   /* paid for beyond the usual */
    bool saving;            /* a checkpoint is being written from it */
    enum version_stage stage;
    struct version_key key;
    uint64_t bytes;
    uint64_t generation;
    const struct tensor *overflow; /* if set, readers get an error instead */
    size_t reader_count;
    uint64_t used_ms; /* when a reader last made progress */
};

/* What a run pays for each buffer from the start. */
uint64_t versions_usual_bytes(const struct run *run);

/* The buffer that is frozen with `key`, or NULL. */
struct version *versions_find(struct run *run, const struct version_key *key);

/* The buffer to overwrite next, or NULL while readers are moving on both. An urgent freeze always gets one.
 */
struct version *versions_choose(struct run *run, bool urgent);

/* Evicts the buffer's readers, and prepares run->freeze. */
enum status versions_begin_freeze(struct run *run, struct version *version, const struct version_key *key,
                                  struct error *err);
void versions_finish_freeze(struct run *run);
