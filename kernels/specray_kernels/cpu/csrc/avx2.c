/* The kernels for x86 processors with AVX2, FMA and F16C. */
#ifdef __x86_64__

#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "vector.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vec widen_float16(const char *eight) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)eight));
}

INLINE vec sum_each(const vec v[LANES]) {
    vec first = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    vec last = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(first, last, 0x20) + _mm256_permute2f128_ps(first, last, 0x31);
}

INLINE vec load_some(const float *from, isize count) {
    return _mm256_maskload_ps(from, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count));
}

#define KERNELS avx2_kernels
#include "build.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
