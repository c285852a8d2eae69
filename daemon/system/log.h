/* Lines on stderr. Names from clients are escaped. Any thread. */
#pragma once

#include <stdbool.h>

/* A private daemon shares the trainer's stderr, and reports only trouble there. Set before any thread. */
void log_set_quiet(bool quiet);

__attribute__((format(printf, 1, 2))) void log_info(const char *format, ...);
__attribute__((format(printf, 1, 2))) void log_error(const char *format, ...);
