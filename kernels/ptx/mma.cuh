// The warp-wide matrix instruction of sm_80 and later.
#pragma once

#include "common/types.cuh"

#define MMA(shape_and_types)                                             \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// sums[16, 8] += a[16, two units] * b[8, two units]^T, in the fragments of `load_matrices`.
template <class Factor>
DEVICE void mma(float* sums, const Unit& a, u32 b0, u32 b1) {
  if constexpr (SAME<Factor, bf16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (SAME<Factor, f16>) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef MMA
