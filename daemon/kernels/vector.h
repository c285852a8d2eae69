/* The kernels for any vector instruction set, written once. The including file first defines:
 *
 *   narrow, wide                     vectors of NARROW floats and of NARROW / 2 doubles
 *   narrow_load(dtype, in, index)    from float16, bfloat16 or float32
 *   narrow_store(dtype, out, index, v)
 *   narrow_blend(weight, x, a)       fma(weight, x - a, a)
 *   wide_load(in, index), wide_store(out, index, v), wide_blend(weight, x, a)
 *   wide_half(v, half)               the low or the high half of a narrow vector
 *
 * and gets fold() and convert(). The dtype and the batch size are constants in each instance of the
 * loop, so that the snapshots' values stay in registers while every average is updated. */
#pragma once

#include "daemon/kernels/kernels.h"

#include "proto/convert.h"

#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (size_t index = 0; (index) < (count); (index)++)

enum {
    WIDE = NARROW / 2,
    NARROWS = BLOCK / NARROW,
    WIDES = BLOCK / WIDE
};

/* The hardware follows fewer streams at once than a sweep has. */
#define PREFETCH_BYTES 1024

SPECIALISED void save_block(const struct fold_task *task, size_t position)
{
    for (size_t t = 0; t < task->target_count; t++) {
        const struct fold_target *target = &task->targets[t];
        void *entry = journal_entry(task->journal, position, t);
        if (target->wide) {
            const char *values = (const char *)target->values + position * sizeof(double);
            __builtin_prefetch(values + PREFETCH_BYTES);
            __builtin_prefetch(values + PREFETCH_BYTES + 64);
            UNROLLED (v, WIDES)
                wide_store(entry, v * WIDE, wide_load(values, v * WIDE));
        } else {
            const char *values = (const char *)target->values + position * sizeof(float);
            __builtin_prefetch(values + PREFETCH_BYTES);
            UNROLLED (v, NARROWS)
                narrow_store(DTYPE_F32, entry, v * NARROW, narrow_load(DTYPE_F32, values, v * NARROW));
        }
    }
    journal_mark(task->journal, position);
}

SPECIALISED void update_narrow(const struct fold_target *target, size_t position, narrow x[][NARROWS],
                               size_t batch)
{
    narrow a[NARROWS];
    UNROLLED (v, NARROWS)
        a[v] = narrow_load(DTYPE_F32, target->values, position + v * NARROW);
    UNROLLED (k, batch) {
        float weight = target->narrow_weights[k];
        if (weight == 0)
            continue;
        UNROLLED (v, NARROWS)
            a[v] = weight == 1 ? x[k][v] : narrow_blend(weight, x[k][v], a[v]);
    }
    UNROLLED (v, NARROWS)
        narrow_store(DTYPE_F32, target->values, position + v * NARROW, a[v]);
}

SPECIALISED void update_wide(const struct fold_task *task, const struct fold_target *target, size_t position,
                             narrow x[][NARROWS], enum dtype dtype, size_t batch)
{
    wide a[WIDES];
    UNROLLED (v, WIDES)
        a[v] = wide_load(target->values, position + v * WIDE);
    UNROLLED (k, batch) {
        double weight = target->weights[k];
        if (weight == 0)
            continue;
        UNROLLED (v, WIDES) {
            wide value = dtype == DTYPE_F64 ? wide_load(task->inputs[k], position + v * WIDE)
                                            : wide_half(x[k][v / 2], v % 2);
            a[v] = weight == 1 ? value : wide_blend(weight, value, a[v]);
        }
    }
    UNROLLED (v, WIDES)
        wide_store(target->values, position + v * WIDE, a[v]);
}

SPECIALISED void sweep(const struct fold_task *task, size_t begin, size_t end, enum dtype dtype, size_t batch)
{
    const size_t input_bytes = dtype == DTYPE_F64 ? 8 : dtype == DTYPE_F32 ? 4 : 2;
    for (size_t position = begin; position < end; position += BLOCK) {
        save_block(task, position);
        narrow x[MAX_BATCH][NARROWS];
        UNROLLED (k, batch) {
            __builtin_prefetch((const char *)task->inputs[k] + position * input_bytes + PREFETCH_BYTES);
            if (dtype == DTYPE_F64)
                continue;
            UNROLLED (v, NARROWS)
                x[k][v] = narrow_load(dtype, task->inputs[k], position + v * NARROW);
        }
        for (size_t t = 0; t < task->target_count; t++) {
            if (dtype == DTYPE_F64 || task->targets[t].wide)
                update_wide(task, &task->targets[t], position, x, dtype, batch);
            else
                update_narrow(&task->targets[t], position, x, batch);
        }
    }
}

SPECIALISED void sweep_batch(const struct fold_task *task, size_t begin, size_t end, enum dtype dtype)
{
    _Static_assert(MAX_BATCH == 4, "one case for each batch size");
    if (task->input_count == 1)
        sweep(task, begin, end, dtype, 1);
    else if (task->input_count == 2)
        sweep(task, begin, end, dtype, 2);
    else if (task->input_count == 3)
        sweep(task, begin, end, dtype, 3);
    else
        sweep(task, begin, end, dtype, 4);
}

static void fold(const struct fold_task *task, size_t begin, size_t end)
{
    size_t whole = end - (end - begin) % BLOCK;
    if (task->dtype == DTYPE_F16)
        sweep_batch(task, begin, whole, DTYPE_F16);
    else if (task->dtype == DTYPE_BF16)
        sweep_batch(task, begin, whole, DTYPE_BF16);
    else if (task->dtype == DTYPE_F32)
        sweep_batch(task, begin, whole, DTYPE_F32);
    else
        sweep_batch(task, begin, whole, DTYPE_F64);
    kernels_plain.fold(task, whole, end);
}

static void convert(enum dtype to, void *out, enum dtype from, const void *in, size_t count)
{
    size_t whole = to == DTYPE_F64 || from == DTYPE_F64 ? 0 : count - count % NARROW;
    for (size_t i = 0; i < whole; i += NARROW)
        narrow_store(to, out, i, narrow_load(from, in, i));
    convert_floats(to, (char *)out + whole * dtype_bytes(to), from,
                   (const char *)in + whole * dtype_bytes(from), count - whole);
}
