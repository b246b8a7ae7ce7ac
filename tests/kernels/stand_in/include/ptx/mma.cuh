// Stands in for kernels/ptx/mma.cuh.
#pragma once

#include "common/types.cuh"

namespace stand_in {

enum class Format { bf16, f16, tf32 };

template <class Factor>
constexpr Format FORMAT = SAME<Factor, bf16>  ? Format::bf16
                          : SAME<Factor, f16> ? Format::f16
                                              : Format::tf32;

void mma(Format format, float* sums, const Unit& a, u32 b0, u32 b1);

}  // namespace stand_in

template <class Factor>
void mma(float* sums, const Unit& a, u32 b0, u32 b1) {
  stand_in::mma(stand_in::FORMAT<Factor>, sums, a, b0, b1);
}
