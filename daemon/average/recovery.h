/* Taking up a state that another daemon left in memory, perhaps in the middle of a pass.
 *
 * The memory comes from a client, so it is checked as a file would be, and read only once. No I/O. Loop
 * thread only. */
#pragma once

#include "daemon/average/state.h"

/* A pass that crashes the daemon would do so for ever. A kill is told from a crash by the journals: they move
 * on. */
#define MAX_FAILED_REPLAYS 2

struct recovery {
    struct book book;
    struct pass_record pass;
    uint32_t failed_replays;
    uint64_t progress;
};

/* Checks that `memory`, of state_memory_bytes(), holds a state of this shape. STATUS_INVALID if not. */
enum status state_examine(const struct state *state, const void *memory, uint32_t slot_count,
                          struct recovery *recovery, struct error *err);

/* Makes it the state's memory. If state_has_unfinished_pass(), the lanes must be run and the pass finished
 * before anything else. */
void state_recover(struct state *state, void *memory, const struct recovery *recovery);

/* Notes the attempt, just before the lanes of the unfinished pass are run again. */
void state_begin_replay(struct state *state);
