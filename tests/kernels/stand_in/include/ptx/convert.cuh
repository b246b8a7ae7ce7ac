// Stands in for kernels/ptx/convert.cuh.
#pragma once

#include "common/types.cuh"

float widen(bf16 x);
float widen(f16 x);
u32 round_to_tf32(u32 bits);

namespace stand_in {
u32 narrow_to_bf16(float x);
u32 narrow_to_f16(float x);
}  // namespace stand_in

template <class Half>
u32 narrow_pair(float low, float high) {
  const auto narrow = SAME<Half, bf16> ? stand_in::narrow_to_bf16 : stand_in::narrow_to_f16;
  return narrow(low) | narrow(high) << 16;
}

inline u32 truncate_pair(float low, float high) {
  const auto narrow = [](float x) {
    const u32 bits = __builtin_isnan(x) ? 0x7fff : __builtin_bit_cast(u32, x) >> 16;
    return (bits & 0x7fff) == 0x7f80 ? bits - 1 : bits;
  };
  return narrow(low) | narrow(high) << 16;
}
