// One warp's share of a tile's product, on tensor cores or, for float32 and float64, without.
//
// Either way `sums[i][j]` is the fragment of a 16 by 8 block: lane `l` holds rows `l / 4` and
// `l / 4 + 8`, and columns `2 (l % 4)` and the next.
#pragma once

#include "portable/tile_loader.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

template <int ROW_BLOCKS, int COLUMN_BLOCKS>
DEVICE void multiply_on_tensor_cores(float (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a,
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

template <class T, int ROW_BLOCKS, int COLUMN_BLOCKS>
DEVICE void multiply_exactly(T (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a, const u8* b) {
  using Run = Vector<T, UNIT_ELEMENTS>;
  const int lane = threadIdx.x % 32;
  a += lane / 4 * ROW_BYTES;
  b += lane % 4 * 2 * ROW_BYTES;
#pragma unroll 4
  for (int unit = 0; unit < DEPTH_UNITS; ++unit) {
    Run a_rows[2 * ROW_BLOCKS];
#pragma unroll
    for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
      a_rows[i] = load<Run>(a + i * 8 * ROW_BYTES + unit * sizeof(Unit));
    }
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_BLOCKS; ++j) {
      const Run b_row = load<Run>(b + (j / 2 * 8 + j % 2) * ROW_BYTES + unit * sizeof(Unit));
#pragma unroll
      for (int k = 0; k < UNIT_ELEMENTS; ++k) {
#pragma unroll
        for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
          sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a_rows[i].at[k] * b_row.at[k];
        }
      }
    }
  }
}

template <class T, int ROW_BLOCKS, int COLUMN_BLOCKS>
DEVICE void multiply(T (&sums)[ROW_BLOCKS][COLUMN_BLOCKS][4], const u8* a, const u8* b) {
  if constexpr (SAME<Factor, T>) {
    multiply_exactly(sums, a, b);
  } else {
    multiply_on_tensor_cores(sums, a, b);
  }
}
