/* The terminal as a full screen that is drawn again and again, and left as it was found. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct screen_size {
    size_t columns, rows;
};

/* False if stdout is no terminal. */
bool screen_enter(void);
void screen_leave(void);

/* 80 columns and no limit on rows where stdout is no terminal. */
struct screen_size screen_size(void);

/* What is printed to stdout between these two replaces the screen at once. */
void screen_begin_frame(void);
void screen_end_frame(void);

/* Waits for a key, or a signal. Gives 0 for none. */
int screen_wait(int timeout_ms);
