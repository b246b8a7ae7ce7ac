// source[outer, depth], with any strides -> packed[outer, pitch], which TMA can read.
//
// A block moves a 32 by 32 tile through shared memory, so that both sides are coalesced.
#include "common/values.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

constexpr int TILE = 32;
constexpr int WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  auto tile = reinterpret_cast<Element(*)[TILE + 1]>(shared_memory());
  Index block = blockIdx.x;
  const Index first_depth = take_digit(block, p.depth_tiles) * TILE, first_outer = block * TILE;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < TILE / WARPS; ++step) {
    const int line = step * WARPS + threadIdx.x / 32;
    const int i = TRANSPOSES ? lane : line, k = TRANSPOSES ? line : lane;
    if (first_outer + i < p.outer && first_depth + k < p.depth) {
      tile[i][k] = p.source[(first_outer + i) * p.outer_stride + (first_depth + k) * p.depth_stride];
    }
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < TILE / WARPS; ++step) {
    const int i = step * WARPS + threadIdx.x / 32;
    if (first_outer + i < p.outer && first_depth + lane < p.depth) {
      p.packed[(first_outer + i) * p.pitch + first_depth + lane] = tile[i][lane];
    }
  }
}
