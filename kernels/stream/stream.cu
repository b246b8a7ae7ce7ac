// x[rows, depth] * weight[columns, depth]^T for few rows, where the time goes into reading weights.
//
// A team of TEAM_WARPS warps owns ROWS rows and COLUMNS columns. Its threads lie along the depth,
// VECTOR elements each, and keep UNROLL loads per column in flight. `x` comes from L1.
//
// A team sees all of its rows, so it can normalise them: it adds their squares beside the products,
// and divides the totals by the root mean square.
//
// Expects
//   ROWS, COLUMNS, TEAM_WARPS, VECTOR, UNROLL, p.rows, p.columns, p.depth, p.row_tiles
//   p.input, p.input_outer_stride, p.input_depth_stride, p.weight, p.weight_outer_stride,
//   p.weight_depth_stride, p.up_weight, p.up_weight_outer_stride, p.up_weight_depth_stride
//   NORMALISES, EPSILON_BITS, HAS_SCALE, p.scale
#include "common/fusion/epilogue.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

using Run = Vector<Element, VECTOR>;
constexpr int TEAM_THREADS = 32 * TEAM_WARPS;
constexpr int WEIGHTS = COLUMNS * PRODUCTS;
constexpr int SUMS = ROWS * WEIGHTS;
constexpr int WARP_TOTALS = SUMS + (NORMALISES ? ROWS : 0);
constexpr int STEP = TEAM_THREADS * VECTOR;

template <class T = Run>
DEVICE T load_weights(const Element* address) {
  if constexpr (sizeof(T) == sizeof(Unit)) {
    return reinterpret<T>(load_streaming(address));
  } else {
    return load<T>(address);
  }
}

// Adds `STEPS` runs of the depth, from `k` on, with every load issued before the first use.
template <int STEPS>
DEVICE void accumulate(Sum (&sums)[SUMS], Sum (&squares)[ROWS], const Element* scale,
                       const Element* const (&rows)[ROWS], const Element* const (&weights)[WEIGHTS],
                       Index k) {
  Run loaded[STEPS][WEIGHTS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int w = 0; w < WEIGHTS; ++w) loaded[step][w] = load_weights(weights[w] + k + step * STEP);
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const Run scales = HAS_SCALE ? load<Run>(scale + k + step * STEP) : Run{};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Run x = load<Run>(rows[row] + k + step * STEP);
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) {
        Sum value = widen(x.at[e]);
        if (NORMALISES) squares[row] += value * value;
        if (HAS_SCALE) value *= widen(scales.at[e]);
#pragma unroll
        for (int w = 0; w < WEIGHTS; ++w) {
          sums[row * WEIGHTS + w] += value * widen(loaded[step][w].at[e]);
        }
      }
    }
  }
}

// Adds each sum over the warp, and writes it to `totals`. A step halves the sums that a lane keeps,
// so that there are about as many shuffles as sums, not five times as many.
template <int ALL, int DISTANCE = 16, int COUNT = ALL>
DEVICE void add_across_warp(const Sum (&sums)[COUNT], Sum* totals) {
  if constexpr (DISTANCE == 0) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) totals[i] = sums[i];
  } else if constexpr (COUNT == 1) {
    const Sum both[1] = {sums[0] + __shfl_xor_sync(~0u, sums[0], DISTANCE)};
    if constexpr (DISTANCE > 1) {
      add_across_warp<ALL, DISTANCE / 2>(both, totals);
    } else if (threadIdx.x % ceil_div(32, ALL) == 0) {
      totals[0] = both[0];
    }
  } else {
    constexpr int HALF = COUNT / 2;
    const bool upper = threadIdx.x & DISTANCE;
    Sum kept[HALF];
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const Sum given = upper ? sums[i] : sums[HALF + i];
      kept[i] = (upper ? sums[HALF + i] : sums[i]) + __shfl_xor_sync(~0u, given, DISTANCE);
    }
    add_across_warp<ALL, DISTANCE / 2>(kept, totals + (upper ? HALF : 0));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int team = threadIdx.x / TEAM_THREADS, member = threadIdx.x % TEAM_THREADS;
  Index block = blockIdx.x;
  const Index first_row = take_digit(block, p.row_tiles) * ROWS;
  const Index first_column = (block * (THREADS / TEAM_THREADS) + team) * COLUMNS;

  const Element* rows[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    rows[row] = p.input + smaller<Index>(first_row + row, p.rows - 1) * p.input_outer_stride;
  }
  Index k = member * VECTOR;
  const Element* weights[WEIGHTS];
#pragma unroll
  for (int w = 0; w < WEIGHTS; ++w) {
    const Index column = smaller<Index>(first_column + w / PRODUCTS, p.columns - 1);
    weights[w] = w % PRODUCTS == 0 ? p.weight + column * p.weight_outer_stride
                                   : p.up_weight + column * p.up_weight_outer_stride;
    // L2 is coherent, so it can be filled while the kernel before this one is still running.
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      if (k + step * STEP < p.depth) prefetch_to_l2(weights[w] + k + step * STEP);
    }
  }
  await_prior_grid();
  release_next_grid();

  Sum sums[SUMS] = {}, squares[ROWS] = {};
  for (; k + (UNROLL - 1) * STEP < p.depth; k += UNROLL * STEP) {
    accumulate<UNROLL>(sums, squares, p.scale, rows, weights, k);
  }
  for (; k < p.depth; k += STEP) accumulate<1>(sums, squares, p.scale, rows, weights, k);

  Sum* totals = reinterpret_cast<Sum*>(shared_memory());
  add_across_warp<SUMS>(sums, totals + threadIdx.x / 32 * WARP_TOTALS);
  if (NORMALISES) add_across_warp<ROWS>(squares, totals + threadIdx.x / 32 * WARP_TOTALS + SUMS);
  __syncthreads();

  for (int i = member; i < ROWS * COLUMNS; i += TEAM_THREADS) {
    const Index row = first_row + i / COLUMNS, column = first_column + i % COLUMNS;
    Sum products[PRODUCTS] = {}, square = 0;
#pragma unroll
    for (int warp = 0; warp < TEAM_WARPS; ++warp) {
      const Sum* of_warp = totals + (team * TEAM_WARPS + warp) * WARP_TOTALS;
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) products[n] += of_warp[i * PRODUCTS + n];
      if (NORMALISES) square += of_warp[SUMS + i / COLUMNS];
    }
    if constexpr (NORMALISES) {
      const Sum inverse_root =
          Functions<Sum>::rsqrt(square / p.depth + __uint_as_float(EPSILON_BITS));
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) products[n] *= inverse_root;
    }
    if (row >= p.rows || column >= p.columns) continue;
    LooseRun<1> run;
    run.places[0] = {row * p.columns + column, true};
    run.is_vector = true;
    run.evaluate(p, [&](int n, int) { return products[n]; }, [&](int) { return column; });
    run.write(p, 0);
  }
}
