#ifdef __x86_64__

#define NAME "avx2"
#define KERNELS avx2_kernels
#define TARGET "avx2,fma,f16c,prfchw" /* A CPU without prefetchw takes it as a no-op. */
#define LANES 8
#define TILE_ROWS 6 /* Two sums a row take 12 of the 16 registers. */
#define FUSED_MULTIPLY_ADD(a, b, c) _mm256_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm256_max_ps(a, b)
#define LOAD_FLOAT16(from) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
#define LOAD_INT8(from) \
    _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(from))))
#define ANY(mask) _mm256_movemask_ps((__m256)(mask))

#include <immintrin.h>

#include "ops.h"

#endif
