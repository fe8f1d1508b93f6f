/* 128-bit vectors, which every 64-bit CPU has. */

#define NAME "portable"
#define KERNELS portable_kernels
#define LANES 4

#ifdef __aarch64__
#include <arm_neon.h>
#define TILE_ROWS 12
#define FUSED_MULTIPLY_ADD(a, b, c) \
    (vec) vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b))
#define LOAD_FLOAT16(from) (vec) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)))
#else
#define TILE_ROWS 6
#endif

#include "ops.h"
