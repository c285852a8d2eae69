/* AVX-512 for a CPU with AVX2, through SIMDe. */
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <stdint.h>

/* SIMDe 0.7 lacks these five conversions. Each works value by value. */
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtps_pd
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

#define EACH_VALUE(Out, To, In, From, vector, expression)                                                    \
    ({                                                                                                       \
        union {                                                                                              \
            In whole;                                                                                        \
            From values[sizeof(In) / sizeof(From)];                                                          \
        } in_ = {vector};                                                                                    \
        union {                                                                                              \
            Out whole;                                                                                       \
            To values[sizeof(Out) / sizeof(To)];                                                             \
        } out_;                                                                                              \
        for (size_t i_ = 0; i_ < sizeof(Out) / sizeof(To); i_++) {                                           \
            From value = in_.values[i_];                                                                     \
            out_.values[i_] = (To)(expression);                                                              \
        }                                                                                                    \
        out_.whole;                                                                                          \
    })

#define _mm512_cvtepi32_epi16(v) EACH_VALUE(__m256i, uint16_t, __m512i, uint32_t, v, value)
#define _mm512_cvtepu16_epi32(v) EACH_VALUE(__m512i, uint32_t, __m256i, uint16_t, v, value)
#define _mm512_cvtps_pd(v) EACH_VALUE(__m512d, double, __m256, float, v, value)
#define _mm512_cvtph_ps(v) EACH_VALUE(__m512, float, __m256i, uint16_t, v, _cvtsh_ss(value))
#define _mm512_cvtps_ph(v, mode) EACH_VALUE(__m256i, uint16_t, __m512, float, v, _cvtss_sh(value, mode))
