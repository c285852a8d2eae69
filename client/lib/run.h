/* A run as its writer holds it.
 *
 * Three threads meet here. The caller fills a slot and queues it; the run's keeper pushes queued slots to a
 * remote daemon; the link's I/O thread frees a slot when its fold is acknowledged. What they share is guarded
 * by the link's lock. */
#pragma once

#include "client/lib/client.h"
#include "client/lib/recorder.h"
#include "client/lib/transfer.h"
#include "proto/pieces.h"

/* How often the keeper looks for meter records and steps that the daemon has not heard of. */
#define KEEPER_TICK_MS 100

enum slot_stage {
    SLOT_FREE,
    SLOT_OPEN,   /* the caller is filling it */
    SLOT_QUEUED, /* committed by the caller, and not yet sent */
    SLOT_SENT,   /* waiting for its fold */
};

struct slot {
    struct polyak_run *run;
    enum slot_stage stage;
    uint64_t sequence;
    char *memory;
    uint32_t due;
    bool seed;
    struct schedule schedule; /* as of its step */
    struct call call;
};

struct polyak_run {
    /* Fixed after attach. */
    struct polyak_client *client;
    struct link *link;
    char name[MAX_NAME_BYTES + 1];
    struct layout layout;
    struct averages averages;
    struct placement placement; /* of a slot */
    struct pieces pieces;
    bool skips;
    bool shared; /* the slots are the daemon's own memory */
    struct mapping slot_memory;
    size_t slot_count;
    bool has_keeper;
    pthread_t keeper;
    atomic_bool stopping;

    /* The caller's alone. */
    struct slot *open;
    bool *filled;             /* by tensor, for the open slot */
    _Atomic size_t nonfinite; /* the first such tensor in the open slot, or SIZE_MAX */
    bool loading;             /* a load may have been left half done */
    bool needs_seed, needs_once, closed;

    /* Guarded by the link's lock. */
    uint64_t session; /* the one in which it is the writer */
    uint64_t timeline;
    struct schedule schedule; /* without the open slot's step */
    bool unreported;          /* the daemon's schedule is behind */
    struct slot slots[MAX_SLOTS];
    uint64_t sequence;
    int64_t folded_step;
    uint64_t lost;
    struct recorder recorder;
    struct error failure; /* once set, the run takes nothing more */
};

/* Begins a public call that needs the run open, and no snapshot open. */
enum status run_enter(struct polyak_run *run, struct patience *patience, struct error *err);

/* The run's failure, if it has one or has just lost its daemon. */
enum status run_check_locked(struct polyak_run *run, struct error *err);
/* Gives up on the run: snapshots that are not yet folded count as lost. */
void run_fail_locked(struct polyak_run *run, const struct error *cause);

/* Waits until every committed snapshot is folded. */
enum status run_drain(struct polyak_run *run, struct patience *patience, struct error *err);
/* Drains, and gets the daemon's ledger with the present schedule in it. */
enum status run_sync(struct polyak_run *run, struct ledger *ledger, struct patience *patience,
                     struct error *err);
/* Reads a Timeline from a reply. */
enum status run_read_timeline(const struct polyak_run *run, const struct call *call, struct ledger *ledger,
                              struct error *err);

/* keeper.c */
enum status keeper_start(struct polyak_run *run, struct error *err);
void keeper_stop(struct polyak_run *run);
/* Hands the filled slot over for folding. */
void keeper_queue_locked(struct slot *slot);
/* Sends the schedule. `call` may be NULL. */
enum status keeper_report_locked(struct polyak_run *run, struct call *call, struct error *err);

/* run_restart.c */
struct restart {
    const struct ledger *ledger;
    struct upload *uploads; /* the parts to overwrite first */
    size_t upload_count;
    json_t *meters; /* saved ones to rewind to, or NULL to keep the present ones */
    bool strict;
};

/* Begins a timeline. The run must be drained. */
enum status run_restart(struct polyak_run *run, const struct restart *restart, struct patience *patience,
                        struct error *err);

/* run_meters.c */
/* Closes every level, for the run's own close. */
void run_end_meters(struct polyak_run *run);

/* run_load.c */
enum status run_send_once(struct polyak_run *run, const void *const *addresses,
                          const struct patience *entered, struct error *err);
