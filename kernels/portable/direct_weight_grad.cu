// The weight's gradient, with few channels in a group, on CUDA cores.
//
// A thread keeps the sums of one step's weights in registers, and walks over tiles of the output's
// gradient: see direct_tile.cuh. The block then adds its threads' sums in a fixed order. Blocks
// that share weights are splits, which another launch adds.
#include "portable/direct_tile.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

using Gradient = Patch<TargetRun, OUTS, 0, TILE_ROWS - 1, 0, TILE_COLUMNS - 1>;

// Puts the totals of neighbouring threads in different banks.
constexpr int PITCH = ceil_div(THREADS, 32) * 32 + LANES % 32;
static_assert(STEP_WEIGHTS * PITCH * sizeof(float) <= SHARED_BYTES, "every thread's sums must fit");

// The inverse of `weight_number`.
DEVICE Index offset_of(const Params& p, u32 channel, int step, u32 number) {
  Tap tap = Tap::first_of(step);
  tap.at[2] = number % STEP_COLUMNS;
  number /= STEP_COLUMNS;
  tap.at[1] += number / OUTS % STEP_ROWS;
  tap.channel += number / OUTS / STEP_ROWS;
  return tap.offset(p, channel + number % OUTS);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const Seat seat;
  Index split = blockIdx.x;
  const int step = take_digit(split, STEPS / SLICES) * SLICES + seat.slice;
  const Index channel_block = take_digit(split, p.channel_blocks);
  const u32 channel = first_channel(p, channel_block, seat.lane);
  await_prior_grid();
  release_next_grid();

  float sums[STEP_WEIGHTS] = {};
#pragma unroll 1
  for (Index item = split * ITEMS + seat.item; item < p.items; item += p.splits * ITEMS) {
    const Tile tile(p, item, channel);
    Gradient gradient;
    Window window;
    gradient.fetch(p.target, tile.in_target());
    window.fetch(p.source, tile.in_source(step));
    tile.for_each_product(window, [&](int weight, int out, int i, int j, float value) {
      sums[weight] += gradient.at(out, i, j) * value;
    });
  }

  float* parts = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int n = 0; n < STEP_WEIGHTS; ++n) parts[n * PITCH + threadIdx.x] = sums[n];
  __syncthreads();
  if (!has_channels(p, channel_block, seat.lane)) return;
  for (int n = seat.item; n < STEP_WEIGHTS; n += ITEMS) {
    const float* first = parts + n * PITCH + seat.slice * SLICE_THREADS + seat.lane;
    float chains[4] = {};
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) chains[item % 4] += first[item * LANES];
    const float total = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    const Index offset = offset_of(p, channel, step, n);
    if (SPLIT) {
      p.partials[split * p.elements + offset] = total;
    } else {
      p.result[offset] = narrow<Element>(total);
    }
  }
}
