/* Reports as lines of text: for a console, and for a log that NVIDIA dllogger's readers accept. No I/O; time
 * is an argument. One thread at a time. */
#pragma once

#include "proto/meters/board.h"

#include <stdio.h>

/* A report at verbosity v shows the meters whose own is at most v. Iteration reports begin at 1. */
void lines_console_report(FILE *out, const struct report *report, unsigned verbosity);
void lines_console_parameters(FILE *out, json_t *parameters);

/* In seconds. */
struct stamp {
    double time;
    double elapsed;
};

/* Also writes the metadata of the meters that are not announced yet. */
void lines_log_report(FILE *out, struct stamp stamp, const struct report *report);
void lines_log_parameters(FILE *out, struct stamp stamp, json_t *parameters);
void lines_log_score(FILE *out, struct stamp stamp, const struct series *series, int64_t step, double value);
