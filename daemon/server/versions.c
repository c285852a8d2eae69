#include "daemon/server/versions.h"

#include "daemon/server/run.h"

uint64_t versions_usual_bytes(const struct run *run)
{
    /* Enough for the model's dtypes and for any average's state. Only a wider dtype costs more. */
    uint64_t bytes = placement_of_version(&run->layout, DTYPE_NONE).bytes;
    for (size_t i = 0; i < run->averages.count; i++)
        if (run->state.parts[i].bytes > bytes)
            bytes = run->state.parts[i].bytes;
    return bytes;
}

struct version *versions_find(struct run *run, const struct version_key *key)
{
    for (struct version *version = run->versions; version < run->versions + VERSION_COUNT; version++)
        if (version->stage == VERSION_FROZEN && version_key_equal(&version->key, key))
            return version;
    return NULL;
}

/* What overwriting a buffer costs, by rank. */
enum cost {
    COST_OUTDATED,
    COST_FRESH_MEMORY,
    COST_CURRENT,
    COST_STALLED_READER,
    COST_MOVING_READER,
    COST_SAVING,
};

static enum cost cost_of(const struct run *run, const struct version *version)
{
    if (version->saving)
        return COST_SAVING;
    if (version->reader_count > 0)
        return uv_now(run->server->loop) - version->used_ms > READ_STALL_MS ? COST_STALLED_READER
                                                                            : COST_MOVING_READER;
    if (version->stage == VERSION_UNUSED)
        return COST_FRESH_MEMORY;
    const struct version_key *key = &version->key;
    struct version_key now = version_key_now(&run->state, key->average, key->floats, key->as_state);
    return version_key_equal(key, &now) && !key->as_state ? COST_CURRENT : COST_OUTDATED;
}

struct version *versions_choose(struct run *run, bool urgent)
{
    struct version *best = run->versions;
    for (struct version *version = best + 1; version < run->versions + VERSION_COUNT; version++) {
        enum cost cost = cost_of(run, version);
        if (cost < cost_of(run, best) || (cost == cost_of(run, best) && version->used_ms < best->used_ms))
            best = version;
    }
    return urgent || cost_of(run, best) != COST_MOVING_READER ? best : NULL;
}

static enum status make_room(struct run *run, struct version *version, uint64_t bytes, struct error *err)
{
    uint64_t paid_bytes = versions_usual_bytes(run) + version->extra_bytes;
    if (!version->segment.id) {
        /* Sized for the widest request, so that readers can keep it mapped. Untouched pages cost nothing. */
        uint64_t widest = placement_of_version(&run->layout, DTYPE_F64).bytes;
        widest = widest > paid_bytes ? widest : paid_bytes;
        TRY(segment_init(&version->segment, "polyak-version", VERSION_HEAD_BYTES + widest, true, err));
    }
    if (bytes > paid_bytes) {
        TRY(charge_raise(&run->charge, run->charge.bytes + bytes - paid_bytes, err));
        version->extra_bytes += bytes - paid_bytes;
    }
    return STATUS_OK;
}

enum status versions_begin_freeze(struct run *run, struct version *version, const struct version_key *key,
                                  struct error *err)
{
    uint64_t bytes = version_placement(&run->state, key).bytes;
    if (make_room(run, version, bytes, err) != STATUS_OK)
        return error_set(err, STATUS_NO_MEMORY, "no room for a version of run '%s': %s", run->name,
                         err->message);
    reads_evict(run->server, version);
    version->stage = VERSION_FREEZING;
    version->key = *key;
    version->bytes = bytes;
    struct version_head *head = (struct version_head *)version->segment.memory;
    atomic_store(&head->generation, ++version->generation);
    freeze_init(&run->freeze, &run->state, key, version->segment.memory + VERSION_HEAD_BYTES);
    return STATUS_OK;
}

void versions_finish_freeze(struct run *run)
{
    for (struct version *version = run->versions; version < run->versions + VERSION_COUNT; version++) {
        if (version->stage == VERSION_FREEZING) {
            version->stage = VERSION_FROZEN;
            version->overflow = freeze_overflow(&run->freeze);
            version->used_ms = uv_now(run->server->loop);
        }
    }
}
