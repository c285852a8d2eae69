/* polyakd's command line. */
#pragma once

#include "proto/bounds.h"
#include "proto/status.h"

#include <stdbool.h>
#include <stdio.h>

struct options {
    const char *listen[MAX_ENDPOINTS];
    size_t listen_count;
    bool insecure;
    const char *state_dir;
    uint64_t checkpoint_ms;
    const char *keys;
    unsigned socket_mode;
    const char *metrics;
    uint64_t max_memory_bytes;
    size_t thread_count;
    bool is_private;            /* started by a trainer, with PARENT_FD */
    const char *private_folder; /* where the trainer's last private daemon listened */
    bool help, version;
};

/* Also fills in the defaults. The options borrow from `argv`. Every failure is wrong usage. */
enum status options_parse(struct options *options, int argc, char **argv, struct error *err);

void options_print_help(FILE *out);

/* "512M", "1.5GiB" or a number of bytes. Units are powers of 1024. */
bool size_parse(const char *text, uint64_t *bytes);
