/* Readers: a Fetch waits for its step, then for a freeze, and then holds a version until its Release.
 *
 * A read names its run rather than pointing at it, since the run may come and go while it waits. */
#pragma once

#include "proto/wire.h"

struct run;
struct server;
struct session;
struct version;

enum read_stage {
    READ_UNUSED,
    READ_WAITING,
    READ_HOLDING
};

struct read {
    enum read_stage stage;
    uint64_t id;
    char run[MAX_NAME_BYTES + 1];
    char average[MAX_NAME_BYTES + 1];
    enum dtype floats;
    Polyak__Want want;
    int64_t step;
    uint64_t timeline;
    uint64_t known_table;
    uint64_t watch;
    uint64_t since_ms, wait_ms;
    struct version *version; /* while holding */
};

/* A reader that follows an average, and is owed its final version. */
struct watch {
    uint64_t id; /* 0 if unused */
    char run[MAX_NAME_BYTES + 1];
    char average[MAX_NAME_BYTES + 1];
    uint64_t timeline; /* with `step`, the last version that it read in full */
    int64_t step;
};

/* Answers the waiting reads that can be served, have failed or have waited long enough. */
void reads_answer(struct server *server);
void reads_answer_run(struct run *run);

/* Fails every read that waits for the run. */
void reads_refuse(const struct run *run, const struct error *err);

/* Prepares run->freeze for the read whose turn it is. False if there is none, or no buffer for it. Bookings
 * and the writer's own reads are urgent. */
bool reads_begin_freeze(struct run *run, bool urgent_only);

/* Whether a pass must end after `step`. */
bool reads_have_booked(const struct run *run, int64_t step);
/* Whether a reader is making progress on one of the run's versions. */
bool reads_are_moving(const struct run *run);

/* Ends the reads that hold `version`, or that belong to `session`. */
void reads_evict(struct server *server, struct version *version);
void reads_drop(struct session *session);

/* watches.c */
enum status watch_register(struct session *session, const struct read *read, struct error *err);
/* Notes that the read, which holds a version, has all of it. */
void watch_note_complete(struct session *session, const struct read *read);
void watches_announce_close(const struct run *run);
bool watches_lack_final(const struct run *run);
