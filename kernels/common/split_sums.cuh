// Adds the parts of sums that were split across blocks, in a fixed order.
//
// A block is SLICES rows of LANES threads. Each row adds every SLICES-th part.
#pragma once

#include "common/values.cuh"
#include "ptx/memory.cuh"

constexpr int LANES = THREADS / SLICES;

// Adds `N` adjacent sums of each of `parts` parts, `part_stride` apart. Every thread of the block
// calls it, and the first row gets the totals.
template <int N>
DEVICE Vector<Sum, N> add_parts(const Sum* first, Index part_stride, Index parts) {
  using Sums = Vector<Sum, N>;
  const auto add = [](Sums& total, const Sums part) {
#pragma unroll
    for (int i = 0; i < N; ++i) total.at[i] += part.at[i];
  };
  Sums total = {};
#pragma unroll 8
  for (Index part = threadIdx.x / LANES; part < parts; part += SLICES) {
    add(total, load<Sums>(first + part * part_stride));
  }
  if constexpr (SLICES > 1) {
    Sums* slices = reinterpret_cast<Sums*>(shared_memory());
    __syncthreads();  // An earlier call may still be reading.
    slices[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < LANES) {
#pragma unroll
      for (int slice = 1; slice < SLICES; ++slice) add(total, slices[slice * LANES + threadIdx.x]);
    }
  }
  return total;
}
