// The forward pass or the input's gradient, with few channels in a group, on CUDA cores.
//
// A thread sums its tile in registers: see direct_tile.cuh. Windows come straight from global
// memory, one step ahead of their use, and L1 serves what neighbours share. The block's filters
// wait in shared memory as float32. Slices divide the steps, and the first adds up their sums.
#include "common/epilogue.cuh"
#include "portable/direct_tile.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

using Quad = Vector<float, 4>;
using Sums = float[OUTS][TILE_ROWS][TILE_COLUMNS];

constexpr int SUMS = OUTS * TILE_ROWS * TILE_COLUMNS;
constexpr int STEP_QUADS = ceil_div(STEP_WEIGHTS, 4);
// Odd, so that lanes read different banks.
constexpr int LANE_QUADS = STEPS * STEP_QUADS | 1;
static_assert(LANES * LANE_QUADS * sizeof(Quad) +
                      (THREADS - SLICE_THREADS) * SUMS * sizeof(float) <=
                  SHARED_BYTES,
              "the filters and the slices' sums must fit");

DEVICE Quad* filters_of(int lane) {
  return reinterpret_cast<Quad*>(shared_memory()) + lane * LANE_QUADS;
}

// Threads read in the order of PyTorch's weights, and have a batch of loads in flight.
DEVICE void stage_filters(const Params& p, Index channel_block) {
  constexpr int WEIGHTS = LANES * STEPS * STEP_WEIGHTS;
  constexpr int BATCH = ceil_div(WEIGHTS, ceil_div(WEIGHTS, 16 * THREADS) * THREADS);
#pragma unroll 1
  for (u32 first = 0; first < WEIGHTS; first += BATCH * THREADS) {
    Element weights[BATCH];
    float* places[BATCH];
#pragma unroll
    for (int n = 0; n < BATCH; ++n) {
      u32 rest = first + n * THREADS + threadIdx.x;
      const auto digit = [&](u32 radix) {
        const int lowest = rest % radix;
        rest /= radix;
        return lowest;
      };
      Tap tap;
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) tap.at[axis] = digit(p.filter(axis));
      tap.channel = digit(p.source_channels);
      const int out = digit(OUTS), lane = digit(LANES);
      weights[n] = p.weight[tap.offset(p, first_channel(p, channel_block, lane) + out)];
      places[n] = reinterpret_cast<float*>(filters_of(lane) + tap.step() * STEP_QUADS) +
                  weight_number(tap.channel, tap.at[1], out, tap.at[2]);
    }
#pragma unroll
    for (int n = 0; n < BATCH; ++n) {
      if (first + n * THREADS + threadIdx.x < WEIGHTS) *places[n] = widen(weights[n]);
    }
  }
  __syncthreads();
}

template <class Visit>
DEVICE void for_each_sum(Sums& sums, Visit visit) {
#pragma unroll
  for (int n = 0; n < SUMS; ++n) {
    const int out = n / (TILE_ROWS * TILE_COLUMNS);
    visit(sums[out][n / TILE_COLUMNS % TILE_ROWS][n % TILE_COLUMNS], n, out);
  }
}

DEVICE void add_slices(Sums& sums, int slice) {
  float* parts = reinterpret_cast<float*>(filters_of(LANES)) + threadIdx.x % SLICE_THREADS;
  const auto part = [&](int slice, int n) {
    return parts + ((slice - 1) * SUMS + n) * SLICE_THREADS;
  };
  if (slice > 0) for_each_sum(sums, [&](float sum, int n, int) { *part(slice, n) = sum; });
  __syncthreads();
  if (slice > 0) return;
#pragma unroll 4
  for (int other = 1; other < SLICES; ++other) {
    for_each_sum(sums, [&](float& sum, int n, int) { sum += *part(other, n); });
  }
}

DEVICE void store_tile(const Params& p, const View& view, const Sums& sums) {
  Element* origin = p.result + view.offset;
#pragma unroll
  for (int out = 0; out < OUTS; out += TargetRun::CHANNELS) {
#pragma unroll
    for (int i = 0; i < TILE_ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < TILE_COLUMNS; j += TargetRun::COLUMNS) {
        float run[TargetRun::ELEMENTS];
#pragma unroll
        for (int n = 0; n < TargetRun::ELEMENTS; ++n) {
          run[n] = activate(sums[out + n % TargetRun::CHANNELS][i][j + n % TargetRun::COLUMNS]);
        }
        if (view.holds(i, j)) store(origin + view.step_to(out, i, j), narrow<Element>(run));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const Seat seat;
  Index item_block = blockIdx.x;
  const Index channel_block = take_digit(item_block, p.channel_blocks);
  const u32 channel = first_channel(p, channel_block, seat.lane);
  await_prior_grid();
  release_next_grid();

#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
    const Index first_item = (item_block * ROUNDS + round) * ITEMS;
    if (round > 0 && first_item >= p.items) break;
    const Tile tile(p, smaller<Index>(first_item + seat.item, p.items - 1), channel);
    Window next;
    next.fetch(p.source, tile.in_source(seat.slice));
    float biases[OUTS];
#pragma unroll
    for (int out = 0; out < OUTS; ++out)
      biases[out] = seat.slice ? 0 : bias_of(p, 0, channel + out);
    if (round == 0) stage_filters(p, channel_block);

    Sums sums;
    for_each_sum(sums, [&](float& sum, int, int out) { sum = biases[out]; });
#pragma unroll 1
    for (int turn = 0; turn < STEPS; turn += SLICES) {
      const int step = turn + seat.slice;
      const Window window = next;
      if (STEPS > SLICES)
        next.fetch(p.source, tile.in_source(step + SLICES, turn + SLICES < STEPS));
      const Quad* filter = filters_of(seat.lane) + step * STEP_QUADS;
      tile.for_each_product(window, [&](int weight, int out, int i, int j, float value) {
        const Quad quad = filter[weight / 4];
        sums[out][i][j] += quad.at[weight % 4] * value;
      });
    }

    if constexpr (SLICES > 1) {
      if (round > 0) __syncthreads();  // The last round's sums may still be read.
      add_slices(sums, seat.slice);
    }
    const bool is_real =
        first_item + seat.item < p.items && has_channels(p, channel_block, seat.lane);
    if (seat.slice == 0 && is_real) store_tile(p, tile.in_target(), sums);
  }
}
