/* How far each average is from the live weights, and whether it still moves, from a fixed sample of the
 * averaged values. Loop thread only, between passes. */
#pragma once

#include "daemon/average/state.h"

#define GAUGE_POINTS 512

struct gauge {
    size_t count;
    struct {
        size_t section, index;
    } points[GAUGE_POINTS];
    double values[MAX_AVERAGES][GAUGE_POINTS]; /* as last read */
    /* Both relative to the size of the live weights, and NAN while unknown. */
    double distance[MAX_AVERAGES]; /* from the newest snapshot */
    double movement[MAX_AVERAGES]; /* in the last pass that the average was due for */
    bool stuck[MAX_AVERAGES];      /* that pass did not move it, though the snapshot differed from it */
};

void gauge_init(struct gauge *gauge, const struct state *state);
/* After a load or a reset. */
void gauge_forget(struct gauge *gauge);
/* After pass_finish(), while the pass's slots still hold their snapshots. */
void gauge_read(struct gauge *gauge, const struct state *state, const char *slots);
