// Conversions between float32 and the narrow types. All but the last round to nearest.
#pragma once

#include "common/types.cuh"

DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two values in one word, `low` at the lower address.
template <class Half>
DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (SAME<Half, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Tensor cores truncate a float32 factor, which would more than double the error.
DEVICE u32 round_to_tf32(u32 bits) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// Two bfloat16 values, rounded towards zero. An infinity becomes finite, and NaN stays NaN.
DEVICE u32 truncate_pair(float low, float high) {
  u32 pair;
  asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
