// Adds the parts of sums that were split across blocks, in a fixed order.
//
// A block is *slices*, rows of threads that take the parts in turns.
//
// Expects
//   p.lanes                               the threads of a slice, a power of two
#pragma once

#include "common/values.cuh"
#include "ptx/memory.cuh"

// Few enough for a multiprocessor to hold all the threads that it can.
constexpr int IN_FLIGHT = 4;

DEVICE Index own_lane(const Params& p) { return threadIdx.x & (p.lanes - 1); }

// Adds `N` adjacent sums of each of `parts` parts, `part_stride` apart, as values of type `T`.
// Every thread of the block calls it, and the first slice gets the totals.
template <class T, int N, class Part>
DEVICE Vector<T, N> add_parts(const Params& p, const Part* first, Index part_stride, Index parts) {
  using Sums = Vector<T, N>;
  const auto add = [](Sums& total, const auto part) {
#pragma unroll
    for (int i = 0; i < N; ++i) total.at[i] += part.at[i];
  };
  const int lanes = p.lanes, shift = __popc(lanes - 1), slices = THREADS >> shift;
  Sums total = {};
  for (Index part = threadIdx.x >> shift; part < parts; part += IN_FLIGHT * slices) {
    Vector<Part, N> loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const Index own = part + i * slices;
      if (own < parts) loaded[i] = load<Vector<Part, N>>(first + own * part_stride);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) add(total, loaded[i]);
  }
  if (slices == 1) return total;
  // The slices within a warp meet by shuffles, and the warps in shared memory.
  for (int distance = lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) total.at[i] += __shfl_xor_sync(~0u, total.at[i], distance);
  }
  Sums* totals = reinterpret_cast<Sums*>(shared_memory());
  __syncthreads();  // An earlier call may still be reading.
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x < lanes) {
    const int pitch = lanes < 32 ? 32 : lanes;
#pragma unroll 8
    for (int other = pitch; other < THREADS; other += pitch)
      add(total, totals[other + threadIdx.x]);
  }
  return total;
}
