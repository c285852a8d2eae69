#include "proto/mix.h"

#include "proto/convert.h"
#include "proto/finite.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define TILE 8192

enum status mix_init(struct mix *mix, const struct layout *layout, const struct placement *placement,
                     struct error *err)
{
    *mix = (struct mix){.layout = layout, .placement = *placement};
    return pieces_init(&mix->pieces, layout, placement, false, err);
}

void mix_fini(struct mix *mix)
{
    for (size_t i = 0; i < mix->count; i++) {
        close(mix->terms[i].fd);
        free(mix->terms[i].path);
        free(mix->terms[i].entries);
        seal_fini(&mix->terms[i].seal);
    }
    free(mix->terms);
    pieces_fini(&mix->pieces);
    *mix = (struct mix){0};
}

static enum status match(struct source *source, const char *path, const struct tensor_file *file,
                         struct error *err)
{
    if (source_add_file(source, file, err) != STATUS_OK || source_check_complete(source, err) != STATUS_OK)
        return error_set(err, STATUS_MISMATCH, "cannot use '%s': %s", path, err->message);
    return STATUS_OK;
}

enum status mix_add(struct mix *mix, const char *path, struct tensor_file *file, struct seal *seal,
                    const struct placement *holds, double weight, struct error *err)
{
    struct term *terms = realloc(mix->terms, (mix->count + 1) * sizeof *terms);
    if (!terms)
        return error_no_memory(err);
    mix->terms = terms;
    struct source source;
    enum status status = source_init(&source, mix->layout, holds, true, err);
    if (status == STATUS_OK)
        status = match(&source, path, file, err);
    char *own_path = status == STATUS_OK ? strdup(path) : NULL;
    if (own_path) {
        terms[mix->count++] =
            (struct term){own_path, file->fd, weight, source.entries, seal ? *seal : (struct seal){0}};
        source.entries = NULL;
        file->fd = -1;
        if (seal)
            *seal = (struct seal){0};
    }
    source_fini(&source);
    return status == STATUS_OK && !own_path ? error_no_memory(err) : status;
}

/* Some consecutive scalars of one tensor, at most TILE. */
struct span {
    size_t tensor;
    uint64_t first;
    size_t count;
};

static enum dtype scalar_in(const struct term *term, const struct span *span)
{
    return dtype_scalar(term->entries[span->tensor].dtype);
}

static enum status load(const struct term *term, const struct span *span, void *raw, struct error *err)
{
    size_t width = dtype_bytes(scalar_in(term, span));
    uint64_t offset = term->entries[span->tensor].offset + span->first * width;
    TRY(seal_check(&term->seal, term->fd, term->path, offset, span->count * width, err));
    return file_read_at(term->fd, raw, span->count * width, offset) ? STATUS_OK
                                                                    : error_errno(err, "read", term->path);
}

/* Inlined with a constant dtype, so that each loop is vectorized. */
static inline void add_as(enum dtype dtype, double *restrict sums, const void *restrict raw, double weight,
                          size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += weight * scalar_load(dtype, raw, i);
}

static void add_scaled(enum dtype dtype, double *sums, const void *raw, double weight, size_t count)
{
    if (dtype == DTYPE_F32)
        add_as(DTYPE_F32, sums, raw, weight, count);
    else if (dtype == DTYPE_BF16)
        add_as(DTYPE_BF16, sums, raw, weight, count);
    else if (dtype == DTYPE_F16)
        add_as(DTYPE_F16, sums, raw, weight, count);
    else
        add_as(DTYPE_F64, sums, raw, weight, count);
}

static enum status too_large(const struct mix *mix, const struct span *span, enum dtype to, struct error *err)
{
    return error_set(err, STATUS_NONFINITE, "tensor '%s' is too large for %s; ask for a wider dtype",
                     mix->layout->tensors[span->tensor].name, dtype_name(to));
}

static enum status sum_span(const struct mix *mix, const struct span *span, enum dtype to, void *out,
                            struct error *err)
{
    double sums[TILE];
    /* Adding to -0 changes no value, not even a zero's sign. */
    for (size_t i = 0; i < span->count; i++)
        sums[i] = -0.0;
    for (const struct term *term = mix->terms; term < mix->terms + mix->count; term++) {
        if (!term->entries[span->tensor].present || term->weight == 0)
            continue;
        TRY(load(term, span, out, err));
        add_scaled(scalar_in(term, span), sums, out, term->weight, span->count);
    }
    convert_floats(to, out, DTYPE_F64, sums, span->count);
    return finite_scan(to, out, span->count * dtype_bytes(to)) ? STATUS_OK : too_large(mix, span, to, err);
}

static enum status copy_span(const struct mix *mix, const struct span *span, enum dtype to, void *out,
                             struct error *err)
{
    const struct term *term = mix->terms;
    while (!term->entries[span->tensor].present)
        REQUIRE(++term < mix->terms + mix->count);
    enum dtype from = scalar_in(term, span);
    if (from == to)
        return load(term, span, out, err);
    double raw[TILE];
    TRY(load(term, span, raw, err));
    convert_floats(to, out, from, raw, span->count);
    /* A mask may hold Inf of its own; only one that the conversion made is wrong. */
    for (size_t i = 0; i < span->count; i++)
        if (!isfinite(scalar_load(to, out, i)) && isfinite(scalar_load(from, raw, i)))
            return too_large(mix, span, to, err);
    return STATUS_OK;
}

static enum status read_piece(const struct mix *mix, const struct piece *piece, char *out, struct error *err)
{
    const struct tensor *tensor = &mix->layout->tensors[piece->tensor];
    enum dtype to = dtype_scalar(mix->placement.dtype[tensor->section]);
    size_t width = dtype_bytes(to);
    uint64_t end = piece->within + piece->bytes;
    for (uint64_t at = piece->within; at < end;) {
        double tile[TILE];
        uint64_t left = (end + width - 1) / width - at / width;
        struct span span = {piece->tensor, at / width, left < TILE ? left : TILE};
        TRY((tensor->role == ROLE_AVERAGE ? sum_span : copy_span)(mix, &span, to, tile, err));
        uint64_t next = left <= TILE ? end : (span.first + TILE) * width;
        memcpy(out + (at - piece->within), (const char *)tile + at % width, next - at);
        at = next;
    }
    return STATUS_OK;
}

enum status mix_read(const struct mix *mix, uint64_t offset, void *chunk, size_t bytes, struct error *err)
{
    memset(chunk, 0, bytes);
    for (struct piece_cursor at = pieces_within(&mix->pieces, offset, offset + bytes); pieces_next(&at);)
        TRY(read_piece(mix, &at.piece, (char *)chunk + (at.piece.offset - offset), err));
    return STATUS_OK;
}
