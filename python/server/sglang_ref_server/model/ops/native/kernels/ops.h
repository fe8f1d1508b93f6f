/* Every op, for the instruction set that the including file has described. */

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* Only these functions may use the wider instructions: the module must load on any CPU. */
#define PRAGMA(text) _Pragma(#text)
#if defined(TARGET) && defined(__clang__)
#define USE_TARGET(set) \
    PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
USE_TARGET(TARGET)
#elif defined(TARGET)
#define USE_TARGET(set) PRAGMA(GCC target(set))
USE_TARGET(TARGET)
#endif

#include "attend_one.h"
#include "attention.h"
#include "convolve.h"
#include "delta_rule.h"
#include "draw.h"
#include "experts.h"
#include "gate.h"
#include "linear.h"
#include "log_softmax.h"
#include "matrix.h"
#include "norm.h"
#include "residual.h"
#include "rotary.h"
#include "top.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels KERNELS = {
    .name = NAME,
    .panel_outputs = TILE_COLUMNS,
    .pack = pack,
    .lookup = lookup,
    .linear = linear,
    .expect = expect,
    .rms_norm = rms_norm,
    .silu_gate = silu_gate,
    .gelu_gate = gelu_gate,
    .add_rms_norm = add_rms_norm,
    .scale = scale_rows,
    .mix_experts = mix_experts,
    .rotate_and_store = rotate_and_store,
    .attend = attend,
    .attend_one = attend_one,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .log_softmax = log_softmax,
    .draw = draw,
    .top = top,
};
