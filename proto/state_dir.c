#include "proto/state_dir.h"

#include "proto/digest.h"

#include <string.h>

/* A file name ends at 255 bytes. */
#define MAX_SPELLED_BYTES 200

enum status state_dir_run_folder(struct path *folder, const char *state_dir, const char *run,
                                 struct error *err)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    char name[256] = RUNS_FOLDER "/";
    const char *at = run;
    for (; *at && strlen(name) < MAX_SPELLED_BYTES; at++) {
        if (strchr(plain, *at) && (at > run || !strchr(".-", *at)))
            text_append(name, sizeof name, "%c", *at);
        else
            text_append(name, sizeof name, "%%%02X", (unsigned char)*at);
    }
    if (*at)
        text_append(name, sizeof name, "~%s", digest_text(digest_bytes(run, strlen(run), 0)).chars);
    return path_join(folder, state_dir, name, err);
}
