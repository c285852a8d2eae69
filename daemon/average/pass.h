/* The fused pass: the waiting snapshots go into all due averages in one sweep over memory.
 *
 * The loop thread plans, begins and finishes a pass; workers run its lanes in between. Running a lane is
 * idempotent, however far an earlier attempt got before its process died. */
#pragma once

#include "daemon/average/state.h"

/* A committed snapshot. */
struct snapshot {
    uint32_t slot;
    uint32_t due;
    int64_t step;
    bool seed;
};

/* Starts an empty plan in state->pass. */
void pass_plan(struct state *state);
/* Adds the next snapshot to a plan that has fewer than MAX_BATCH. */
void pass_add(struct state *state, const struct snapshot *snapshot);
/* Records the plan in the state's head. */
void pass_begin(struct state *state);

/* Any thread. `slots` is where slot 0 begins. */
void pass_run_lane(const struct state *state, const struct kernels *kernels, const char *slots, size_t lane);

/* Moves the clocks on, once every lane has run. */
void pass_finish(struct state *state);
