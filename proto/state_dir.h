/* The shape of a daemon's state folder, which docs/formats.md describes. Any thread. */
#pragma once

#include "proto/file.h"

#define RUNS_FOLDER "runs"
#define STATE_LOCK_NAME "lock"
#define METER_LOG_NAME "dllogger.json"
#define SCORE_LOG_NAME "scores.json"

/* STATE_DIR/runs/NAME, with the name made safe: it cannot leave the folder, hide, or pass for another. */
enum status state_dir_run_folder(struct path *folder, const char *state_dir, const char *run,
                                 struct error *err);

/* Calls `visit` with each run's folder, until it fails. */
enum status state_dir_each_run(const char *state_dir,
                               enum status (*visit)(void *context, const char *folder, struct error *err),
                               void *context, struct error *err);

/* RUN_FOLDER/checkpoint-NUMBER. Numbers rise from 1. */
enum status state_dir_checkpoint_folder(struct path *folder, const char *run_folder, uint64_t number,
                                        struct error *err);
/* The highest number up to `limit` that a checkpoint has, finished or not; 0 for none. */
enum status state_dir_newest_checkpoint(const char *run_folder, uint64_t limit, uint64_t *number,
                                        struct error *err);
