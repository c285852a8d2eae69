#include "proto/meters/board.h"

#include <stdlib.h>
#include <string.h>

struct board *board_new(void)
{
    return calloc(1, sizeof(struct board));
}

void board_free(struct board *board)
{
    if (!board)
        return;
    for (size_t i = 0; i < board->count; i++)
        meter_free(board->meters[i]);
    scores_fini(&board->scores);
    json_decref(board->parameters);
    free(board);
}

struct meter *board_find(const struct board *board, const char *name)
{
    for (size_t i = 0; i < board->count; i++)
        if (strcmp(board->meters[i]->settings.name, name) == 0)
            return board->meters[i];
    return NULL;
}

/* Whether `settings` fit beside the other meters. */
static enum status check_room(const struct board *board, const struct meter_settings *settings,
                              struct error *err)
{
    const struct meter *replaced = board_find(board, settings->name);
    if (!replaced && board->count == MAX_METERS)
        return error_set(err, STATUS_LIMIT, "meter '%s' is one too many; a run has at most %d",
                         settings->name, MAX_METERS);
    size_t sampled = 0;
    for (size_t i = 0; i < board->count; i++)
        sampled += board->meters[i] != replaced && meter_settings_keep_samples(&board->meters[i]->settings);
    if (sampled >= MAX_QUANTILE_METERS && meter_settings_keep_samples(settings))
        return error_set(err, STATUS_LIMIT,
                         "meter '%s' is one too many with a quantile; a run has at most %d", settings->name,
                         MAX_QUANTILE_METERS);
    return STATUS_OK;
}

enum status board_add(struct board *board, const struct meter_settings *settings, struct meter **meter,
                      struct error *err)
{
    if (board_find(board, settings->name))
        return error_set(err, STATUS_INVALID, "two meters are named '%s'", settings->name);
    TRY(check_room(board, settings, err));
    *meter = meter_new(settings);
    if (!*meter)
        return error_no_memory(err);
    board->meters[board->count++] = *meter;
    return STATUS_OK;
}

enum status board_meter(struct board *board, const char *name, struct meter **meter, struct error *err)
{
    struct meter_settings settings;
    *meter = board_find(board, name);
    if (*meter)
        return STATUS_OK;
    TRY(meter_settings_parse(&settings, &(struct meter_spec){.name = name}, err));
    return board_add(board, &settings, meter, err);
}

static struct short_text aggregators_text(const struct meter_settings *settings)
{
    struct short_text text = {""};
    for (enum level level = 0; level < LEVEL_COUNT; level++)
        text_append(text.chars, sizeof text.chars, "%s%s", level ? "/" : "",
                    aggregator_text(settings->aggregators[level]).chars);
    return text;
}

static enum status check_change(const struct meter *meter, const struct meter_settings *settings,
                                struct error *err)
{
    if (meter->registered && !meter_settings_equal(&meter->settings, settings))
        return error_set(err, STATUS_MISMATCH,
                         "meter '%s' is already registered with other settings; use another name",
                         settings->name);
    if (!meter_settings_agree(&meter->settings, settings) && !meter_is_empty(meter))
        return error_set(
            err, STATUS_MISMATCH,
            "meter '%s' has records as %s, and cannot become %s; register it before its first record, "
            "or call reset_meter",
            settings->name, aggregators_text(&meter->settings).chars, aggregators_text(settings).chars);
    return STATUS_OK;
}

/* Makes the meter if it is new, and leaves one that exists as it is. */
static enum status prepare(struct board *board, const struct meter_spec *spec, struct error *err)
{
    struct meter_settings settings;
    TRY(meter_settings_parse(&settings, spec, err));
    struct meter *meter = board_find(board, settings.name);
    if (!meter)
        return board_add(board, &settings, &meter, err);
    TRY(check_change(meter, &settings, err));
    return check_room(board, &settings, err);
}

enum status board_register(struct board *board, const struct meter_spec *specs, size_t count,
                           struct error *err)
{
    size_t before = board->count;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++)
        status = prepare(board, &specs[i], err);
    while (status != STATUS_OK && board->count > before)
        meter_free(board->meters[--board->count]);
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        struct meter_settings settings;
        struct meter *meter = board_find(board, specs[i].name);
        TRY(meter_settings_parse(&settings, &specs[i], err));
        TRY(check_change(meter, &settings, err));
        TRY(check_room(board, &settings, err));
        meter->announced &= meter_settings_equal(&meter->settings, &settings);
        meter->settings = settings;
        meter->registered = true;
    }
    return status;
}

void board_inherit(struct board *board)
{
    for (size_t i = 0; i < board->count; i++)
        board->meters[i]->registered = false;
}

#define ONLY(mode) (1U << (mode))
#define ALL_MODES (ONLY(MODE_COUNT) - 1)

/* Reports the open windows of one level, if there is a reporter, and closes them unless it is the run's. */
static void end_level(struct board *board, enum level level, unsigned modes, const struct reporter *reporter)
{
    struct meter *meters[MAX_METERS];
    struct report report = {board, level, (enum mode)__builtin_ctz(modes), meters, 0};
    for (size_t i = 0; i < board->count; i++)
        if (modes & ONLY(board->meters[i]->settings.mode) &&
            window_is_open(&board->meters[i]->windows[level]))
            meters[report.count++] = board->meters[i];
    if (reporter && report.count > 0)
        reporter->report(reporter->context, &report);
    /* The run level stays open, so that a job that is resumed after its close goes on with it. */
    for (size_t i = 0; i < report.count && level != LEVEL_RUN; i++)
        board->dropped += !meter_close(meters[i], level);
}

static void end_epoch(struct board *board, unsigned modes, const struct reporter *reporter)
{
    end_level(board, LEVEL_ITERATION, modes, NULL);
    end_level(board, LEVEL_EPOCH, modes, reporter);
    for (enum mode mode = 0; mode < MODE_COUNT; mode++)
        if (modes & ONLY(mode))
            board->iterations[mode] = 0;
}

static void end_iteration(struct board *board, enum mode mode, uint64_t log_every,
                          const struct reporter *reporter)
{
    if (++board->iterations[mode] % log_every == 0 || mode == MODE_CALIB)
        end_level(board, LEVEL_ITERATION, ONLY(mode), reporter);
}

void board_apply(struct board *board, const struct event *event, struct meter *meter,
                 const struct reporter *reporter)
{
    switch (event->kind) {
    case EVENT_RECORD:
        board->dropped += !meter || !meter_record(meter, event->value, event->n);
        break;
    case EVENT_RESET:
        if (meter)
            meter_reset(meter);
        break;
    case EVENT_END_ITERATION:
        end_iteration(board, event->subject, (uint64_t)event->n, reporter);
        break;
    case EVENT_END_EPOCH:
        end_epoch(board, ALL_MODES & ~ONLY(MODE_CALIB), reporter);
        board->epoch++;
        break;
    case EVENT_END_CALIBRATION:
        end_epoch(board, ONLY(MODE_CALIB), reporter);
        break;
    default:
        end_epoch(board, ONLY(MODE_CALIB), reporter);
        end_epoch(board, ALL_MODES & ~ONLY(MODE_CALIB), reporter);
        end_level(board, LEVEL_RUN, ALL_MODES, reporter);
    }
}

enum status board_add_parameters(struct board *board, json_t *parameters, struct error *err)
{
    if (!json_is_object(parameters))
        return error_set(err, STATUS_INVALID, "hyperparameters must be a JSON object");
    /* Not json_copy(), which leaves out the members that it has no memory for. */
    json_t *merged = json_object();
    bool whole = (!board->parameters || json_object_update(merged, board->parameters) == 0) &&
                 json_object_update(merged, parameters) == 0;
    size_t bytes = whole ? json_dumpb(merged, NULL, 0, JSON_COMPACT) : 0;
    if (bytes == 0 || bytes > MAX_PARAMETER_BYTES) {
        json_decref(merged);
        if (bytes == 0)
            return error_no_memory(err);
        return error_set(err, STATUS_LIMIT, "the hyperparameters take %s; the limit is %s",
                         size_text(bytes).chars, size_text(MAX_PARAMETER_BYTES).chars);
    }
    json_decref(board->parameters);
    board->parameters = merged;
    return STATUS_OK;
}

enum status board_carry_over(struct board *loaded, const struct board *present, bool strict,
                             struct error *err)
{
    for (size_t i = 0; i < present->count; i++) {
        const struct meter_settings *settings = &present->meters[i]->settings;
        struct meter *meter = board_find(loaded, settings->name);
        if (!present->meters[i]->registered)
            continue;
        if (!meter)
            TRY(board_add(loaded, settings, &meter, err));
        if (!meter_settings_agree(&meter->settings, settings) && !meter_is_empty(meter) && strict)
            return error_set(
                err, STATUS_MISMATCH,
                "meter '%s' was saved as %s, and is now %s; nothing was changed. Register it as it was, "
                "or load with strict=False",
                settings->name, aggregators_text(&meter->settings).chars, aggregators_text(settings).chars);
        TRY(check_room(loaded, settings, err));
        if (!meter_settings_agree(&meter->settings, settings))
            meter_reset(meter);
        meter->settings = *settings;
        meter->registered = true;
        meter->announced = present->meters[i]->announced;
    }
    loaded->dropped = present->dropped;
    return present->parameters ? board_add_parameters(loaded, present->parameters, err) : STATUS_OK;
}
