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
