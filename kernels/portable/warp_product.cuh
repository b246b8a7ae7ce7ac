// One warp's share of a tile's product, on tensor cores or, for float32 and float64, without.
//
// The lanes form a grid of 8 by 4, and each holds runs of ROW_RUN rows by runs of COLUMN_RUN
// columns. Its sum for its row `i` and column `j` is `sums[i / 2][j / 2][i % 2 * 2 + j % 2]`, which
// for tensor cores makes `sums[i][j]` the fragment of a 16 by 8 block.
#pragma once

#include "portable/tile_loader.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

constexpr int WARP_COLUMNS = THREADS / 32 / WARP_ROWS;
constexpr int ROW_BLOCKS = TILE_ROWS / WARP_ROWS / 16;
constexpr int COLUMN_BLOCKS = TILE_COLUMNS / WARP_COLUMNS / 8;
static_assert(ROW_BLOCKS > 0 && COLUMN_BLOCKS % 2 == 0, "a warp's tile is a multiple of 16 by 16");
constexpr int ROW_RUN = EXACT ? smaller(UNIT_ELEMENTS, 2 * ROW_BLOCKS) : 1;
constexpr int COLUMN_RUN = EXACT ? smaller(UNIT_ELEMENTS, COLUMN_BLOCKS) : 2;

// A lane's rows and columns, within the warp's. Shared memory serves a wide load in half the time
// if the lanes read in pairs that are 1 apart, or all in pairs that are 2 apart.
DEVICE int row_of(int i) {
  const int lane = threadIdx.x % 32, first = EXACT ? lane / 8 * 2 + lane % 2 : lane / 4;
  return (i / ROW_RUN * 8 + first) * ROW_RUN + i % ROW_RUN;
}

DEVICE int column_of(int j) {
  const int first = threadIdx.x / (EXACT ? 2 : 1) % 4;
  return (j / COLUMN_RUN * 4 + first) * COLUMN_RUN + j % COLUMN_RUN;
}

template <class T>
DEVICE void multiply_on_tensor_cores(T (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a,
                                     const u8* b) {
  const int lane = threadIdx.x % 32;
  const u32 a_row = shared_address(a) + lane % 16 * ROW_BYTES + lane / 16 * sizeof(Unit);
  const u32 b_row =
      shared_address(b) + (lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * sizeof(Unit);
#pragma unroll
  for (int unit = 0; unit < DEPTH_UNITS; unit += 2) {
    Unit a_blocks[ROW_BLOCKS];
#pragma unroll
    for (int i = 0; i < ROW_BLOCKS; ++i) {
      a_blocks[i] = load_matrices(a_row + i * 16 * ROW_BYTES + unit * sizeof(Unit));
    }
#pragma unroll
    for (int j = 0; j < COLUMN_BLOCKS; j += 2) {
      const Unit b_blocks = load_matrices(b_row + j * 8 * ROW_BYTES + unit * sizeof(Unit));
#pragma unroll
      for (int i = 0; i < ROW_BLOCKS; ++i) {
        mma<Factor>(sums[i][j], a_blocks[i], b_blocks.at[0], b_blocks.at[1]);
        mma<Factor>(sums[i][j + 1], a_blocks[i], b_blocks.at[2], b_blocks.at[3]);
      }
    }
  }
}

template <class T>
DEVICE void multiply_exactly(T (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a, const u8* b) {
  constexpr int ROWS = 2 * ROW_BLOCKS, COLUMNS = 2 * COLUMN_BLOCKS;
#pragma unroll 16
  for (int k = 0; k < TILE_DEPTH; ++k) {
    Vector<T, ROW_RUN> rows[ROWS / ROW_RUN];
    Vector<T, COLUMN_RUN> columns[COLUMNS / COLUMN_RUN];
#pragma unroll
    for (int i = 0; i < ROWS; i += ROW_RUN) {
      rows[i / ROW_RUN] =
          load<Vector<T, ROW_RUN>>(a + k * pitch_bytes(TILE_ROWS) + row_of(i) * sizeof(T));
    }
#pragma unroll
    for (int j = 0; j < COLUMNS; j += COLUMN_RUN) {
      columns[j / COLUMN_RUN] =
          load<Vector<T, COLUMN_RUN>>(b + k * pitch_bytes(TILE_COLUMNS) + column_of(j) * sizeof(T));
    }
    // Going back and forth lets each product reuse an operand of the one before.
#pragma unroll
    for (int n = 0; n < ROWS * COLUMNS; ++n) {
      const int j = n / ROWS, i = j % 2 == 0 ? n % ROWS : ROWS - 1 - n % ROWS;
      sums[i / 2][j / 2][i % 2 * 2 + j % 2] +=
          rows[i / ROW_RUN].at[i % ROW_RUN] * columns[j / COLUMN_RUN].at[j % COLUMN_RUN];
    }
  }
}

// Adds the products of the warp's rows from `row` on and its columns from `column` on.
template <class T>
DEVICE void multiply(T (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a, int row, const u8* b,
                     int column) {
  if constexpr (SAME<Factor, T>) {
    multiply_exactly(sums, a + row * sizeof(T), b + column * sizeof(T));
  } else {
    multiply_on_tensor_cores(sums, a + row * ROW_BYTES, b + column * ROW_BYTES);
  }
}
