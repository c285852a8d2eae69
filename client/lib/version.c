#include "client/lib/version.h"

#include "proto/host.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum status query_init(struct query *query, const char *run, const char *average,
                       const struct polyak_fetch_options *given, struct polyak_fetch_options *options,
                       struct error *err)
{
    TRY(api_read_struct(options, sizeof *options, given, 0, err));
    *query = (struct query){
        .want = options->wait ? POLYAK__WANT__AT_LEAST : POLYAK__WANT__NEWEST,
        .step = options->min_step,
        .progress = options->progress,
        .context = options->context,
    };
    TRY(name_check("a run", run, err));
    TRY(name_check("an average", average, err));
    snprintf(query->run, sizeof query->run, "%s", run);
    snprintf(query->average, sizeof query->average, "%s", average);
    return dtype_parse_float(options->dtype, &query->floats, err);
}

static enum status take_table(struct daemon *daemon, uint64_t id, zmq_msg_t *bytes, struct error *err)
{
    if (daemon->table && daemon->table->id == id)
        return STATUS_OK;
    struct table *table = calloc(1, sizeof *table);
    enum status status =
        table ? wire_unpack_table(&table->layout, zmq_msg_data(bytes), zmq_msg_size(bytes), err)
              : error_no_memory(err);
    if (status != STATUS_OK) {
        free(table);
        return status;
    }
    table->id = id;
    table->references = 1;
    table_release(daemon->table);
    daemon->table = table;
    return STATUS_OK;
}

static enum status take_label(struct polyak_version *version, struct call *call, struct error *err)
{
    if (call->reply->body_case != POLYAK__REPLY__BODY_LABEL)
        return error_set(err, STATUS_PROTOCOL, "the daemon answered a fetch without a label");
    version->label = *call->reply->label;
    TRY(take_table(version->daemon, version->label.table, &call->bulk, err));
    if (version->table && version->table->id != version->label.table &&
        layout_compare(&version->table->layout, &version->daemon->table->layout, err) != STATUS_OK)
        return error_set(err, STATUS_MISMATCH, "run '%s' was replaced during the read: %s",
                         version->query.run, err->message);
    if (!version->table) {
        version->table = version->daemon->table;
        version->table->references++;
    }
    const struct layout *layout = &version->table->layout;
    version->placement = version->query.want == POLYAK__WANT__STATE
                             ? placement_of_state(layout, version->label.wide)
                             : placement_of_version(layout, version->query.floats);
    if (version->placement.bytes != version->label.bytes)
        return error_set(err, STATUS_PROTOCOL, "the version's size does not fit its tensors");
    return STATUS_OK;
}

static enum status ask(struct polyak_version *version, uint32_t wait_ms, struct outlook *outlook,
                       struct patience patience, struct error *err)
{
    struct query *query = &version->query;
    struct link *link = version->daemon->link;
    Polyak__Fetch fetch = POLYAK__FETCH__INIT;
    fetch.run = query->run;
    fetch.average = query->average;
    fetch.dtype = (char *)(query->floats == DTYPE_NONE ? "" : dtype_name(query->floats));
    fetch.want = query->want;
    fetch.step = query->step;
    fetch.timeline = query->timeline;
    fetch.watch = query->watch;
    fetch.wait_ms = wait_ms;
    fetch.known_table = version->daemon->table ? version->daemon->table->id : 0;

    struct call call = {0};
    TRY(link_connect(link, &patience, err));
    TRY(link_send(link, REQUEST(FETCH, fetch, &fetch), NULL, &call, err));
    version->read = call.id;
    patience.deadline_ms = host_now_ms() + wait_ms + patience.timeout_ms;
    enum status status = call_await(link, &call, &patience, err);
    if (status == STATUS_OK)
        status = take_label(version, &call, err);
    if (status == STATUS_AGAIN && call.reply->body_case == POLYAK__REPLY__BODY_WAITING)
        *outlook = (struct outlook){call.reply->waiting->step, call.reply->waiting->writer_alive};
    if (status == STATUS_AGAIN)
        version->read = 0;
    if (status != STATUS_OK)
        version_release(version, false);
    call_fini(link, &call);
    return status;
}

enum status version_try(struct polyak_client *client, struct daemon *daemon, const struct query *query,
                        uint32_t wait_ms, struct polyak_version **version, struct outlook *outlook,
                        struct patience *patience, struct error *err)
{
    *outlook = (struct outlook){.step = NO_STEP};
    *version = calloc(1, sizeof **version);
    if (!*version)
        return error_no_memory(err);
    **version = (struct polyak_version){.client = client, .daemon = daemon, .query = *query};
    daemon->users++;
    enum status status = ask(*version, wait_ms, outlook, *patience, err);
    if (status != STATUS_OK) {
        polyak_version_free(*version);
        *version = NULL;
    }
    return status;
}

enum status version_renew(struct polyak_version *version, struct patience *patience, struct error *err)
{
    struct outlook outlook;
    version_release(version, false);
    enum status status = ask(version, 0, &outlook, *patience, err);
    if (status != STATUS_STALE || version->query.want != POLYAK__WANT__NEXT)
        return status;
    /* A new run has the name, so the watcher's last version says nothing about its versions. */
    version->query.timeline = 0;
    version->query.step = NO_STEP;
    return ask(version, 0, &outlook, *patience, err);
}

static void note_seen(const struct polyak_version *version)
{
    if (version->watched) {
        version->watched->timeline = version->label.timeline;
        version->watched->step = version->label.step;
    }
}

void version_release(struct polyak_version *version, bool complete)
{
    Polyak__Release release = POLYAK__RELEASE__INIT;
    struct error ignored;
    release.read = version->read;
    release.complete = complete;
    if (version->read)
        link_send(version->daemon->link, REQUEST(RELEASE, release, &release), NULL, NULL, &ignored);
    version->read = 0;
    if (complete) {
        note_seen(version);
        version->watched = NULL;
        /* Reading it again must not wait for yet another version. */
        if (version->query.want == POLYAK__WANT__NEXT)
            version->query.want = POLYAK__WANT__NEWEST;
        version->query.watch = 0;
    }
}

void polyak_version_free(struct polyak_version *version)
{
    if (!version || client_is_forked(version->client))
        return;
    note_seen(version);
    version_release(version, false);
    table_release(version->table);
    version->daemon->users--;
    free(version);
}

static enum status fetch(struct polyak_client *client, const char *run, const char *average,
                         const struct polyak_fetch_options *given, struct polyak_version **version,
                         struct error *err)
{
    struct patience patience;
    struct polyak_fetch_options options;
    struct query query;
    struct daemon *daemon;
    *version = NULL;
    TRY(client_enter(client, &patience, err));
    TRY(query_init(&query, run, average, given, &options, err));
    TRY(client_locate(client, run, &daemon, &patience, err));
    struct patience waiting =
        options.timeout_ms ? patience_start(options.timeout_ms, patience.interrupted) : patience;
    for (int64_t last_step = NO_STEP;;) {
        struct outlook outlook;
        uint32_t wait_ms = waiting.timeout_ms < PING_MS ? (uint32_t)waiting.timeout_ms : PING_MS;
        patience_renew(&patience);
        enum status status = version_try(client, daemon, &query, wait_ms, version, &outlook, &patience, err);
        if (status != STATUS_AGAIN && status != STATUS_DISCONNECTED)
            return status;
        if (status == STATUS_AGAIN && outlook.step != last_step && !options.timeout_ms)
            patience_renew(&waiting);
        last_step = outlook.step;
        TRY(patience_pause(&waiting, err));
    }
}

enum polyak_status polyak_fetch(struct polyak_client *client, const char *run, const char *average,
                                const struct polyak_fetch_options *options, struct polyak_version **version)
{
    return api_result(fetch(client, run, average, options, version, api_error()));
}

size_t polyak_version_tensor_count(const struct polyak_version *version)
{
    return version->table->layout.tensor_count;
}

uint64_t polyak_version_tensor(const struct polyak_version *version, size_t index,
                               struct polyak_tensor *tensor)
{
    const struct layout *layout = &version->table->layout;
    struct polyak_tensor described = {.size = tensor->size};
    const struct tensor *own = index < layout->tensor_count ? &layout->tensors[index] : NULL;
    bool held = own && placement_holds(&version->placement, own);
    if (held) {
        described.name = own->name;
        described.dtype = dtype_name(version->placement.dtype[own->section]);
        described.ndim = own->ndim;
        described.shape = own->shape;
        described.role = (enum polyak_role)own->role;
        described.tied_to = tensor_is_tied(layout, own) ? layout->tensors[own->owner].name : NULL;
        described.global_shape = tensor_is_shard(own) ? own->global_shape : NULL;
        described.offset = tensor_is_shard(own) ? own->offset : NULL;
    }
    memcpy(tensor, &described, tensor->size < sizeof described ? tensor->size : sizeof described);
    return held ? placement_bytes(&version->placement, own) : 0;
}

int64_t polyak_version_step(const struct polyak_version *version)
{
    return version->label.step;
}

uint64_t polyak_version_timeline(const struct polyak_version *version)
{
    return version->label.timeline;
}

uint64_t polyak_version_lost(const struct polyak_version *version)
{
    return version->label.lost;
}
