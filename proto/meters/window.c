#include "proto/meters/window.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const char *const names[STAT_QUANTILE] = {"mean", "min", "max", "last", "sum", "std"};

enum status aggregator_parse(struct aggregator *aggregator, const char *text, struct error *err)
{
    *aggregator = (struct aggregator){0};
    while (aggregator->statistic < STAT_QUANTILE && strcmp(names[aggregator->statistic], text) != 0)
        aggregator->statistic++;
    if (aggregator->statistic < STAT_QUANTILE)
        return STATUS_OK;
    const char *rest = text[0] == 'p' ? number_parse(text + 1, &aggregator->percent) : NULL;
    if (!rest || *rest || signbit(aggregator->percent) || aggregator->percent > 100)
        return error_set(err, STATUS_INVALID,
                         "'%.64s' is no aggregator; use mean, min, max, last, sum, std, or p0 to p100", text);
    return STATUS_OK;
}

struct short_text aggregator_text(struct aggregator aggregator)
{
    struct short_text text;
    if (aggregator.statistic == STAT_QUANTILE)
        snprintf(text.chars, sizeof text.chars, "p%s", number_text(aggregator.percent).chars);
    else
        snprintf(text.chars, sizeof text.chars, "%s", names[aggregator.statistic]);
    return text;
}

void total_add(struct total *total, double value)
{
    double sum = total->sum + value;
    total->error += fabs(total->sum) >= fabs(value) ? total->sum - sum + value : value - sum + total->sum;
    total->sum = sum;
}

double total_value(struct total total)
{
    return total.sum + total.error;
}

void window_init(struct window *window)
{
    *window = (struct window){.tally = {.min = INFINITY, .max = -INFINITY, .closed = NAN}};
}

void window_fini(struct window *window)
{
    samples_fini(&window->samples);
}

bool window_add(struct window *window, struct aggregator aggregator, double value, double n)
{
    struct tally *tally = &window->tally;
    if (!isfinite(value)) {
        tally->nonfinite++;
        return true;
    }
    if (aggregator.statistic == STAT_QUANTILE && !samples_add(&window->samples, value, n))
        return false;
    if (tally->n.sum == 0)
        tally->first = value;
    total_add(&tally->n, n);
    total_add(&tally->sum, aggregator.statistic == STAT_SUM ? value : value * n);
    double difference = value - tally->first - tally->mean;
    tally->mean += difference * (n / total_value(tally->n));
    tally->squares += n * difference * (value - tally->first - tally->mean);
    tally->min = fmin(tally->min, value);
    tally->max = fmax(tally->max, value);
    tally->last = value;
    return true;
}

bool window_is_open(const struct window *window)
{
    return window->tally.n.sum > 0 || window->tally.nonfinite > 0;
}

static double quantile(struct window *window, double percent)
{
    const struct tally *tally = &window->tally;
    if (percent == 0 || percent == 100 || window->samples.count == 0)
        return percent == 0 ? tally->min : tally->max;
    return fmin(fmax(samples_quantile(&window->samples, percent), tally->min), tally->max);
}

static double aggregate(struct window *window, struct aggregator aggregator)
{
    const struct tally *tally = &window->tally;
    switch (aggregator.statistic) {
    case STAT_MEAN:
        return total_value(tally->sum) / total_value(tally->n);
    case STAT_MIN:
        return tally->min;
    case STAT_MAX:
        return tally->max;
    case STAT_LAST:
        return tally->last;
    case STAT_SUM:
        return total_value(tally->sum);
    case STAT_STD:
        return sqrt(fabs(tally->squares) / total_value(tally->n));
    default:
        return quantile(window, aggregator.percent);
    }
}

double window_value(struct window *window, struct aggregator aggregator)
{
    if (!window_is_open(window))
        return window->tally.closed;
    double value = window->tally.n.sum > 0 ? aggregate(window, aggregator) : NAN;
    return isfinite(value) ? value : NAN;
}

static bool hand_on_samples(const struct window *window, struct window *next, struct aggregator aggregator)
{
    /* The extremes are exact even where the samples are rounded. */
    double min = fmin(next->tally.min, window->tally.min);
    double max = fmax(next->tally.max, window->tally.max);
    bool added = true;
    for (size_t i = 0; i < window->samples.count; i++)
        added &= window_add(next, aggregator, window->samples.items[i].value, window->samples.items[i].n);
    next->tally.min = min;
    next->tally.max = max;
    return added;
}

bool window_close(struct window *window, struct aggregator aggregator, struct window *next,
                  struct aggregator next_aggregator)
{
    if (!window_is_open(window))
        return true;
    double value = window_value(window, aggregator);
    bool added = true;
    if (next && aggregator.statistic == STAT_QUANTILE && next_aggregator.statistic == STAT_QUANTILE)
        added = hand_on_samples(window, next, next_aggregator);
    else if (next && window->tally.n.sum > 0)
        added = window_add(next, next_aggregator, value, total_value(window->tally.n));
    if (next)
        next->tally.nonfinite += window->tally.nonfinite;
    window_fini(window);
    window_init(window);
    window->tally.closed = value;
    return added;
}
