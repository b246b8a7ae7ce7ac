// c[rows, columns] = a[rows, depth] * b[columns, depth]^T, for any `Product` that says where the
// elements lie. Runs on sm_80 and later.
//
// A block owns one tile of one slice (a group, or a stride's phase) and one split of the depth. Its
// warps form a WARP_ROWS by WARP_COLUMNS grid. All of them fetch the next stage into registers
// while they multiply the current one from shared memory. When gated, `b` alternates between the
// two weights, so that a thread holds both products of each of its elements.
//
// Expects
//   TILE_ROWS, TILE_COLUMNS, WARP_ROWS, p.row_tiles, p.column_tiles
//   DEPTH_UNITS                           of one stage
//   p.splits, p.split_depth               split-K
#pragma once

#include "common/fusion/epilogue.cuh"
#include "portable/warp_product.cuh"
#include "ptx/grid.cuh"

constexpr int STAGE_BYTES = tile_bytes(TILE_ROWS) + tile_bytes(TILE_COLUMNS);
// A gate's `b` changes weight after one run of every lane.
constexpr int GATE_ROWS = 4 * COLUMN_RUN;
static_assert(2 * STAGE_BYTES <= SHARED_BYTES, "two stages must fit");

template <class Product>
DEVICE void run_tiled_product(const Params& p) {
  Index block = blockIdx.x;
  const Index first_row = take_digit(block, p.row_tiles) * TILE_ROWS;
  const Index first_column = take_digit(block, p.column_tiles) * (TILE_COLUMNS / PRODUCTS);
  const Index split = take_digit(block, p.splits);
  const Product product(p, block);

  TileLoader<TILE_ROWS, A_ACCESS> a(
      [&](int i) { return product.a_outer(smaller<Index>(first_row + i, p.rows - 1)); });
  TileLoader<TILE_COLUMNS, B_ACCESS> b([&](int i) {
    const Index column = first_column + i / (GATE_ROWS * PRODUCTS) * GATE_ROWS + i % GATE_ROWS;
    return product.b_outer(smaller<Index>(column, p.columns - 1), i / GATE_ROWS % PRODUCTS);
  });
  const Index begin = split * p.split_depth;
  const Index end = smaller<Index>(begin + p.split_depth, p.depth);
  const auto fetch = [&](Index first) {
    const auto bounded = [&](int k, Depth depth) {
      depth.exists &= first + k < end;
      return depth;
    };
    a.fetch([&](int k) { return bounded(k, product.a_depth(first + k)); },
            [&](const Outer& outer, const Depth& depth) { return product.a_inside(outer, depth); });
    b.fetch([&](int k) { return bounded(k, product.b_depth(first + k)); },
            [&](const Outer& outer, const Depth& depth) { return product.b_inside(outer, depth); });
  };

  await_prior_grid();
  release_next_grid();

  const int warp = threadIdx.x / 32;
  const int warp_row = warp % WARP_ROWS * ROW_BLOCKS * 16;
  const int warp_column = warp / WARP_ROWS * COLUMN_BLOCKS * 8;
  Sum sums[ROW_BLOCKS][COLUMN_BLOCKS][4] = {};
  Index first = first_with_terms<TILE_DEPTH>(product, begin, end);
  fetch(first);
  for (int stage = 0; first < end; stage ^= 1) {
    u8* a_tile = shared_memory() + stage * STAGE_BYTES;
    u8* b_tile = a_tile + tile_bytes(TILE_ROWS);
    a.stash(a_tile);
    b.stash(b_tile);
    first = first_with_terms<TILE_DEPTH>(product, first + TILE_DEPTH, end);
    fetch(first);  // Before the barrier, or the compiler sinks it below the products.
    __syncthreads();
    multiply(sums, a_tile, warp_row, b_tile, warp_column);
  }

#pragma unroll
  for (int first = 0; first < 2 * COLUMN_BLOCKS / PRODUCTS; first += COLUMN_RUN) {
    const Index column = first_column + warp_column / PRODUCTS + column_of(first);
    Place columns[COLUMN_RUN];
    bool adjacent = true;
#pragma unroll
    for (int e = 0; e < COLUMN_RUN; ++e) {
      columns[e] = product.c_column(column + e);
      columns[e].exists &= column + e < p.columns;
      adjacent &= columns[e].exists && columns[e].offset == columns[0].offset + e;
    }
    constexpr int GROUP = Epilogue::LOADS == 0 ? 1 : smaller(2 * ROW_BLOCKS, 16 / COLUMN_RUN);
    finish_loose_runs<2 * ROW_BLOCKS, GROUP, COLUMN_RUN>(p, split, [&](int i, auto& run) {
      const Index row = first_row + warp_row + row_of(i),
                  real_row = smaller<Index>(row, p.rows - 1);
      const Index offset = product.c_row(real_row);
      run.is_vector = row < p.rows && adjacent && (offset + columns[0].offset) % COLUMN_RUN == 0;
#pragma unroll
      for (int e = 0; e < COLUMN_RUN; ++e) {
        const bool is_inside = product.c_inside(row, column + e);
        run.places[e] = {offset + columns[e].offset,
                         row < p.rows && columns[e].exists && is_inside};
        run.is_vector &= is_inside;
      }
      const auto sum_of = [&](int n, int e) {
        const int j = first * PRODUCTS + n * COLUMN_RUN + e;
        return sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      };
      run.evaluate(p, sum_of, [&](int e) {
        return product.channel(real_row, smaller<Index>(column + e, p.columns - 1));
      });
    });
  }
}
