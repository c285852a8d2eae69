#include "proto/convert.h"

void convert_floats(enum dtype to, void *out, enum dtype from, const void *in, size_t count)
{
    REQUIRE(dtype_is_float(to) && dtype_is_float(from));
    for (size_t i = 0; i < count; i++) {
        double value = scalar_load(from, in, i);
        if (to == DTYPE_F64)
            ((double *)out)[i] = value;
        else if (to == DTYPE_F32)
            ((float *)out)[i] = (float)value;
        else
            ((uint16_t *)out)[i] =
                to == DTYPE_F16 ? f16_from_float((float)value) : bf16_from_float((float)value);
    }
}
