/* Splits a large copy among a few threads, since one core cannot fill the memory bus.
 *
 * The threads last for the call only, which keeps forks simple and costs microseconds. Any thread. */
#pragma once

#include <stdint.h>

/* Calls `work` on ranges that cover [0, bytes) and begin at multiples of 64, perhaps side by side.
 * `load_bytes` is how many of them it will touch. */
void spread(uint64_t bytes, uint64_t load_bytes, void (*work)(void *context, uint64_t begin, uint64_t end),
            void *context);
