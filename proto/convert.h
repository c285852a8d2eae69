/* Conversion between the four float types, in plain C. These define the bits that every kernel gives.
 *
 * Rounding is to nearest, ties to even. float64 reaches the 16-bit types through float32, as in torch.
 * Any thread. */
#pragma once

#include "proto/dtype.h"

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf16_to_float(uint16_t half)
{
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_float(uint16_t half)
{
    uint32_t sign = (half & 0x8000U) << 16;
    uint32_t magnitude = half & 0x7fffU;
    if (magnitude < 0x400)
        return float_from_bits(sign | float_bits((float)magnitude * 0x1p-24F));
    if (magnitude < 0x7c00)
        return float_from_bits(sign | ((magnitude << 13) + ((127U - 15) << 23)));
    return float_from_bits(sign | 0x7f800000 | magnitude << 13 | (magnitude > 0x7c00 ? 0x400000 : 0));
}

static inline uint16_t f16_from_float(float value)
{
    uint32_t sign = float_bits(value) >> 16 & 0x8000;
    uint32_t magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= float_bits(65520.0F))
        return (uint16_t)(sign | 0x7c00);
    /* Next to 0.5 floats are 2^-24 apart, as float16's subnormals are, so the sum does the rounding. */
    if (magnitude < float_bits(0x1p-14F))
        return (uint16_t)(sign | (float_bits(float_from_bits(magnitude) + 0.5F) - float_bits(0.5F)));
    magnitude -= (127U - 15) << 23;
    return (uint16_t)(sign | (magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

/* Value `index` of an array of floats, exactly. The array need not be aligned. */
static inline double scalar_load(enum dtype dtype, const void *array, size_t index)
{
    union {
        uint16_t half;
        float single;
        double wide;
    } value;
    const char *bytes = array;
    if (dtype == DTYPE_F64) {
        memcpy(&value, bytes + index * 8, 8);
        return value.wide;
    }
    if (dtype == DTYPE_F32) {
        memcpy(&value, bytes + index * 4, 4);
        return value.single;
    }
    memcpy(&value, bytes + index * 2, 2);
    return dtype == DTYPE_F16 ? f16_to_float(value.half) : bf16_to_float(value.half);
}

/* Converts `count` floats. `out` must be aligned to its type. */
void convert_floats(enum dtype to, void *out, enum dtype from, const void *in, size_t count);
