#include "client/cli/progress.h"

#include "proto/host.h"
#include "proto/text.h"

#include <stdio.h>
#include <unistd.h>

#define QUIET_MS 200
#define REDRAW_MS 50
#define BAR "##############################"

void progress_update(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    struct progress *progress = context;
    uint64_t now_ms = host_now_ms();
    if (!progress->started_ms)
        progress->started_ms = now_ms;
    uint64_t elapsed_ms = now_ms - progress->started_ms;
    if (elapsed_ms < QUIET_MS || now_ms - progress->drawn_ms < REDRAW_MS || !isatty(STDERR_FILENO))
        return;
    double share = (double)done_bytes / (double)total_bytes;
    const int width = sizeof BAR - 1;
    fprintf(stderr, "\r[%-*.*s] %3.0f%%  %s of %s  %s/s\033[K", width, (int)(share * width), BAR, share * 100,
            size_text(done_bytes).chars, size_text(total_bytes).chars,
            size_text(done_bytes * 1000 / elapsed_ms).chars);
    progress->drawn_ms = now_ms;
    progress->visible = true;
}

void progress_end(struct progress *progress)
{
    if (progress->visible)
        fputs("\r\033[K", stderr);
    *progress = (struct progress){0};
}
