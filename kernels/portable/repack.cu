// source[outer, depth], with any strides -> packed[outer, pitch], which TMA can read.
//
// A block moves a square tile through shared memory, so that both sides are coalesced.
#include "common/values.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

// A lane moves every 32nd element of a line, and a warp every WARPS-th line.
constexpr int WARPS = THREADS / 32;
constexpr int STEPS = TILE * TILE / THREADS;
constexpr int PITCH = TILE + (sizeof(Element) == 2 ? 2 : 1);

DEVICE int line_of(int step) { return step / (TILE / 32) * WARPS + threadIdx.x / 32; }
DEVICE int place_of(int step) { return step % (TILE / 32) * 32 + threadIdx.x % 32; }

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  auto tile = reinterpret_cast<Element(*)[PITCH]>(shared_memory());
  Index block = blockIdx.x;
  const Index first_depth = take_digit(block, p.depth_tiles) * TILE, first_outer = block * TILE;
  Element values[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Index i = first_outer + (TRANSPOSES ? place_of(step) : line_of(step));
    const Index k = first_depth + (TRANSPOSES ? line_of(step) : place_of(step));
    values[step] = i < p.outer && k < p.depth
                       ? p.source[i * p.source_outer_stride + k * p.source_depth_stride]
                       : Element{};
    if (TRANSPOSES) tile[place_of(step)][line_of(step)] = values[step];
  }
  if (TRANSPOSES) __syncthreads();
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Index i = first_outer + line_of(step), k = first_depth + place_of(step);
    if (i < p.outer && k < p.depth) {
      p.packed[i * p.pitch + k] = TRANSPOSES ? tile[line_of(step)][place_of(step)] : values[step];
    }
  }
}
