// x[rows, depth] * weight[columns, depth]^T -> result[rows, columns], by `cp.async` and `mma.sync`.
//
// A block owns one tile, and one split or phase of the depth. Its warps form a grid, with ROW_WARPS
// along the rows. Copies run STAGES - 1 stages ahead of the products, and fragments one step, also
// across the barrier between two stages. When gated, a warp has the same columns of both weights.
//
// Expects
//   TILE_ROWS, TILE_COLUMNS, ROW_WARPS, STAGES, RESIDENT_BLOCKS
//   INPUT_TRANSPOSED, WEIGHT_TRANSPOSED
//   p.input, p.input_pitch, p.weight,     each factor, and the elements between its lines
//   p.weight_pitch, p.up_weight,
//   p.up_weight_pitch
//   p.depth, p.split_depth, p.tiles, p.row_tiles, p.column_tiles, p.band_rows, p.band_tiles
#include "ampere_matmul/factor.cuh"
#include "ampere_matmul/store.cuh"
#include "common/ampere/fragments.cuh"
#include "ptx/grid.cuh"

using Input = FactorStage<INPUT_FORM, TILE_ROWS, INPUT_TRANSPOSED>;
using Weight = FactorStage<WEIGHT_FORM, TILE_COLUMNS, WEIGHT_TRANSPOSED>;
using Stage = Slot<STAGES, Input::BYTES + PRODUCTS * Weight::BYTES>;

constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS;
constexpr int WARP_COLUMNS = TILE_COLUMNS / (THREADS / 32 / ROW_WARPS);
constexpr int SLABS = WARP_ROWS / 16, STRIPS = PRODUCTS * WARP_COLUMNS / 8;
using WarpFragments = Fragments<SLABS, STRIPS>;
using Out = SlabStore<WARP_COLUMNS, Input::IS_PAIRED, Weight::IS_PAIRED>;
static_assert(THREADS / 32 * Out::BYTES <= SHARED_BYTES, "the epilogue must fit");

struct Tile {
  Index row, column, split, phase = 0;
  Range depth;

  // Tiles go down a band of rows before they go across, so that a wave's factors stay in L2. The
  // last phase tends to have the most taps, and starts first.
  template <class P>
  DEVICE explicit Tile(const P& p) {
    split = blockIdx.x;
    Index band = take_digit(split, p.tiles);
    const Index index = take_digit(band, p.band_tiles);
    const Index height = smaller<Index>(p.band_rows, p.row_tiles - band * p.band_rows);
    row = (band * p.band_rows + index % height) * TILE_ROWS;
    Index across = index / height;
    if constexpr (PHASES > 1) {
      column = take_digit(across, p.column_tiles) * TILE_COLUMNS;
      phase = PHASES - 1 - across;
      depth = {Index(p.phase_depths[phase]), Index(p.phase_depths[phase + 1])};
    } else {
      column = across * TILE_COLUMNS;
      depth = {split * p.split_depth, smaller<Index>((split + 1) * p.split_depth, p.depth)};
    }
  }
};

// Starts the copies of the stage at `depth`, as one group. Past the end they read nothing.
DEVICE void copy_stage(const Params& p, const Tile& tile, Stage& stage, Range& depth) {
  const Range columns = {tile.column, p.columns};
  u8* weights = stage.bytes() + Input::BYTES;
  Weight::copy(p, weights, p.weight, p.weight_pitch, columns, depth);
  if (PRODUCTS == 2)
    Weight::copy(p, weights + Weight::BYTES, p.up_weight, p.up_weight_pitch, columns, depth);
  Input::copy(p, stage.bytes(), p.input, p.input_pitch, {tile.row, p.rows}, depth);
  commit_copies();
  stage.advance();
  depth.first += TILE_DEPTH;
}

DEVICE WarpFragments read_step(const Stage& stage, int row, int column, int unit) {
  WarpFragments fragments;
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    fragments.slabs[slab] = Input::read<true>(stage.bytes(), row + slab * 16, unit);
  }
#pragma unroll
  for (int pair = 0; pair < STRIPS / 2; ++pair) {
    const u8* weight = stage.bytes() + Input::BYTES + pair * 16 / WARP_COLUMNS * Weight::BYTES;
    fragments.pairs[pair] = Weight::read<false>(weight, column + pair * 16 % WARP_COLUMNS, unit);
  }
  return fragments;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const Tile tile(p);
  const int warp = threadIdx.x / 32;
  const int row = warp % ROW_WARPS * WARP_ROWS, column = warp / ROW_WARPS * WARP_COLUMNS;
  await_prior_grid();
  release_next_grid();

  Stage filled, stage;
  Range ahead = tile.depth;
#pragma unroll 1
  for (int i = 1; i < STAGES; ++i) copy_stage(p, tile, filled, ahead);
  await_copies<STAGES - 2>();
  __syncthreads();

  float sums[SLABS][4 * STRIPS] = {};
  WarpFragments next = read_step(stage, row, column, 0);
#pragma unroll 1
  for (Index depth = tile.depth.first; depth < tile.depth.end; depth += TILE_DEPTH) {
#pragma unroll
    for (int unit = 2; unit <= DEPTH_UNITS; unit += 2) {
      const WarpFragments fragments = next;
      if (unit == DEPTH_UNITS) {
        await_copies<STAGES - 2>();
        __syncthreads();
        stage.advance();
      }
      next = read_step(stage, row, column, unit % DEPTH_UNITS);
      if (unit == 2) copy_stage(p, tile, filled, ahead);
      fragments.multiply([&](int slab, int strip) { return sums[slab] + 4 * strip; });
    }
  }

  // The epilogue takes the place of the ring.
  const Out out(p, shared_memory() + warp * Out::BYTES, tile.column + column, tile.split);
  await_copies<0>();
  __syncthreads();
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab)
    out.finish(tile.row + row + slab * 16, tile.phase, sums[slab]);
}
