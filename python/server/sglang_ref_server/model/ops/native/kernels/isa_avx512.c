#ifdef __x86_64__

#define NAME "avx512"
#define KERNELS avx512_kernels
#define TARGET "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,prfchw"
#define LANES 16
#define TILE_ROWS 12 /* Two sums a row take 24 of the 32 registers. */
#define FUSED_MULTIPLY_ADD(a, b, c) _mm512_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm512_max_ps(a, b)
#define LOAD_FLOAT16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define LOAD_INT8(from) \
    _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(from))))
#define ANY(mask) _mm512_movepi32_mask((__m512i)(mask))

#include <immintrin.h>

#include "ops.h"

#endif
