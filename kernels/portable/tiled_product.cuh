// c[rows, columns] = a[rows, depth] * b[columns, depth]^T, for any `Product` that says where the
// elements lie. Runs on sm_80 and later.
//
// A block owns one tile of one slice (a group, or a stride's phase) and one split of the depth. Its
// warps form a WARP_ROWS by WARP_COLUMNS grid. All of them fetch the next stage into registers
// while they multiply the current one from shared memory. When gated, `b` alternates between the
// two weights, so that a thread holds both products of each of its elements.
#pragma once

#include "common/epilogue.cuh"
#include "portable/warp_product.cuh"
#include "ptx/grid.cuh"

// Where a row or a column of `c` lies.
struct Place {
  Index offset;
  bool exists;
};

constexpr int STAGE_BYTES = tile_bytes(TILE_ROWS) + tile_bytes(TILE_COLUMNS);
// A gate's `b` changes weight after one run of every lane.
constexpr int GATE_ROWS = 4 * COLUMN_RUN;
static_assert(2 * STAGE_BYTES <= SHARED_BYTES, "two stages must fit");

// Writes one run of columns, in one access if they are `adjacent` and the first is aligned.
template <class T>
DEVICE void store_run(T* tensor, Index row, const Place (&columns)[COLUMN_RUN], bool adjacent,
                      const Sum (&values)[COLUMN_RUN]) {
  const auto narrowed = narrow<T>(values);
  if (adjacent && (row + columns[0].offset) % COLUMN_RUN == 0) {
    store(tensor + row + columns[0].offset, narrowed);
  } else {
#pragma unroll
    for (int e = 0; e < COLUMN_RUN; ++e) {
      if (columns[e].exists) tensor[row + columns[e].offset] = narrowed.at[e];
    }
  }
}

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
            [](const Outer&, const Depth&) { return true; });
    b.fetch([&](int k) { return bounded(k, product.b_depth(first + k)); },
            [&](const Outer& outer, const Depth& depth) { return product.b_inside(outer, depth); });
  };

  await_prior_grid();
  release_next_grid();

  const int warp = threadIdx.x / 32;
  const int warp_row = warp % WARP_ROWS * ROW_BLOCKS * 16;
  const int warp_column = warp / WARP_ROWS * COLUMN_BLOCKS * 8;
  Sum sums[ROW_BLOCKS][COLUMN_BLOCKS][4] = {};
  fetch(begin);
  int stage = 0;
  for (Index first = begin; first < end; first += TILE_DEPTH, stage ^= 1) {
    u8* a_tile = shared_memory() + stage * STAGE_BYTES;
    u8* b_tile = a_tile + tile_bytes(TILE_ROWS);
    a.stash(a_tile);
    b.stash(b_tile);
    fetch(first + TILE_DEPTH);  // Before the barrier, or the compiler sinks it below the products.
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
#pragma unroll
    for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
      const Index row = first_row + warp_row + row_of(i);
      if (row >= p.rows) continue;
      const Index offset = product.c_row(row);
      Sum values[PRODUCTS][COLUMN_RUN];
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) {
#pragma unroll
        for (int e = 0; e < COLUMN_RUN; ++e) {
          const int j = first * PRODUCTS + n * COLUMN_RUN + e;
          const Index channel = product.channel(row, smaller<Index>(column + e, p.columns - 1));
          values[n][e] =
              sums[i / 2][j / 2][i % 2 * 2 + j % 2] + (SPLIT ? 0 : bias_of(p, n, channel));
        }
        if (SPLIT) {
          store_run(p.partials, (split * PRODUCTS + n) * p.elements + offset, columns, adjacent,
                    values[n]);
        } else if (SAVES_PRODUCTS) {
          store_run(saved_product(p, n), offset, columns, adjacent, values[n]);
        }
      }
      if (SPLIT) continue;
#pragma unroll
      for (int e = 0; e < COLUMN_RUN; ++e)
        values[0][e] = combine(values[0][e], values[PRODUCTS - 1][e]);
      store_run(p.result, offset, columns, adjacent, values[0]);
    }
  }
}
