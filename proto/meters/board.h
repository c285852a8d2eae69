/* All of a run's meters, scores and hyperparameters, and the loop counters that close their levels.
 *
 * No I/O: reports go to a callback. One thread at a time. */
#pragma once

#include "proto/meters/meter.h"
#include "proto/meters/scores.h"

#include <jansson.h>

struct board {
    struct meter *meters[MAX_METERS];
    size_t count;
    struct scores scores;
    json_t *parameters;              /* an object, or NULL */
    uint64_t epoch;                  /* from 0 */
    uint64_t iterations[MODE_COUNT]; /* ended so far in this epoch or calibration */
    uint64_t dropped;                /* records that found no room, here or in the trainer */
};

/* One level of some meters, just before it is closed. */
struct report {
    const struct board *board;
    enum level level;
    enum mode mode; /* MODE_TRAIN also for an epoch and for the run */
    struct meter *const *meters;
    size_t count;
};

struct reporter {
    void (*report)(void *context, const struct report *report);
    void *context;
};

/* NULL without memory. */
struct board *board_new(void);
void board_free(struct board *board);

/* NULL if there is none. */
struct meter *board_find(const struct board *board, const char *name);
/* Adds a meter that is not there yet. */
enum status board_add(struct board *board, const struct meter_settings *settings, struct meter **meter,
                      struct error *err);
/* Finds a meter, or makes one with the default settings. */
enum status board_meter(struct board *board, const char *name, struct meter **meter, struct error *err);

/* Registers meters: all of them, or none. */
enum status board_register(struct board *board, const struct meter_spec *specs, size_t count,
                           struct error *err);
/* For a new writer, whose registrations may differ. */
void board_inherit(struct board *board);

/* Applies an event that has passed event_check(). `meter` is for the kinds that name one. */
void board_apply(struct board *board, const struct event *event, struct meter *meter,
                 const struct reporter *reporter);

/* Adds to the hyperparameters. */
enum status board_add_parameters(struct board *board, json_t *parameters, struct error *err);

/* Gives a loaded board what outlasts a rewind: the writer's registrations, and its hyperparameters. With
 * `strict`, aggregators that differ are an error; without, such a meter starts empty. */
enum status board_carry_over(struct board *loaded, const struct board *present, bool strict,
                             struct error *err);

/* codec.c */
/* The exact state, as JSON without reals. NULL without memory. */
json_t *board_to_json(const struct board *board);
/* A NULL `json` gives an empty board. */
enum status board_from_json(json_t *json, struct board **board, struct error *err);

/* view.c */
/* What `polyak meters --json` prints, which has the `history` of each meter and score. NULL without memory.
 */
json_t *board_view(struct board *board, bool history);
