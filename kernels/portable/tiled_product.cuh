// c[rows, columns] = a[rows, depth] * b[columns, depth]^T, for any `Product` that says where the
// elements lie. Runs on sm_80 and later.
//
// A block owns one tile of one slice (a group, or a stride's phase) and one split of the depth. Its
// warps form a WARP_ROWS by WARP_COLUMNS grid. All of them fetch the next stage into registers
// while they multiply the current one from shared memory. When gated, `b` alternates between the
// two weights every 8 rows, so that a thread holds both products of each of its elements.
#pragma once

#include "common/epilogue.cuh"
#include "portable/warp_product.cuh"
#include "ptx/grid.cuh"

// Where a row or a column of `c` lies.
struct Place {
  Index offset;
  bool exists;
};

constexpr int WARP_COLUMNS = THREADS / 32 / WARP_ROWS;
constexpr int ROW_BLOCKS = TILE_ROWS / WARP_ROWS / 16;
constexpr int COLUMN_BLOCKS = TILE_COLUMNS / WARP_COLUMNS / 8;
constexpr int STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * ROW_BYTES;
static_assert(ROW_BLOCKS > 0 && COLUMN_BLOCKS % 2 == 0, "a warp's tile is a multiple of 16 by 16");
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
    const Index column = first_column + i / (8 * PRODUCTS) * 8 + i % 8;
    return product.b_outer(smaller<Index>(column, p.columns - 1), i / 8 % PRODUCTS);
  });
  const Index begin = split * p.split_depth;
  const Index end = smaller<Index>(begin + p.split_depth, p.depth);
  const auto fetch = [&](Index first) {
    const auto bounded = [&](int k, Depth depth) {
      depth.exists &= first + k < end;
      return depth;
    };
    a.fetch([&](int k) { return bounded(k, product.a_depth(first + k)); },
            [](const Outer&, const Depth&) { return true; });
    b.fetch([&](int k) { return bounded(k, product.b_depth(first + k)); },
            [&](const Outer& outer, const Depth& depth) { return product.b_inside(outer, depth); });
  };

  await_prior_grid();
  release_next_grid();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_row = warp % WARP_ROWS * ROW_BLOCKS * 16;
  const int warp_column = warp / WARP_ROWS * COLUMN_BLOCKS * 8;
  Sum sums[ROW_BLOCKS][COLUMN_BLOCKS][4] = {};
  fetch(begin);
  int stage = 0;
  for (Index first = begin; first < end; first += TILE_DEPTH, stage ^= 1) {
    u8* a_tile = shared_memory() + stage * STAGE_BYTES;
    u8* b_tile = a_tile + TILE_ROWS * ROW_BYTES;
    a.stash(a_tile);
    b.stash(b_tile);
    __syncthreads();
    if (first + TILE_DEPTH < end) fetch(first + TILE_DEPTH);
    multiply(sums, a_tile + warp_row * ROW_BYTES, b_tile + warp_column * ROW_BYTES);
  }

#pragma unroll
  for (int j = 0; j < 2 * COLUMN_BLOCKS / PRODUCTS; ++j) {
    const Index column = first_column + warp_column / PRODUCTS + j / 2 * 8 + lane % 4 * 2 + j % 2;
    const Place across = product.c_column(column);
    if (column >= p.columns || !across.exists) continue;
#pragma unroll
    for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
      const Index row = first_row + warp_row + i * 8 + lane / 4;
      if (row >= p.rows) continue;
      const Index offset = product.c_row(row) + across.offset;
      Sum products[PRODUCTS];
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) {
        products[n] = sums[i / 2][j / 2 * PRODUCTS + n][i % 2 * 2 + j % 2];
        if (SPLIT) p.partials[(split * PRODUCTS + n) * p.elements + offset] = products[n];
      }
      if (!SPLIT) finish(p, offset, product.channel(row, column), products);
    }
  }
}
