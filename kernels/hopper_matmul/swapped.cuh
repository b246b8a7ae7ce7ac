// A TF32 product whose weight is transposed, as in a data gradient.
//
// `wgmma` cannot transpose 32-bit values, but its first factor may come from registers. So the host
// swaps the factors, the consumers read the transposed one themselves, and the result is stored
// transposed. A lane holds two adjacent rows, placed so that a warp's loads meet no bank twice.
#pragma once

#include "hopper_matmul/store_boxes.cuh"

// The first of the lane's rows, in a block of 64.
DEVICE int swapped_row() {
  const int warp = threadIdx.x / 32 % 4, pair = threadIdx.x % 32 / 4;
  return warp / 2 * 32 + pair / 2 % 2 * 16 + warp % 2 * 8 + pair / 4 * 4 + pair % 2 * 2;
}

// `panels` are 32 lines of depth by 32 rows. Hands `used` back as soon as its products are done.
template <int BLOCKS, int HALF_N, int LOADERS>
DEVICE void multiply_swapped(float (&sums)[BLOCKS][HALF_N], const u8* panels, const u8* lines,
                             Release<LOADERS>& used) {
  const auto b = Descriptor::of(shared_address(lines), 0, 1024, LINE_BYTES);
  const int row = swapped_row();
  const auto pair_at = [&](int block, int depth) {
    const int line = (2 * block + row / 32) * 32 + depth;
    return load<Vector<u32, 2>>(panels + line * LINE_BYTES + (row % 32 * 4 ^ depth % 8 * 16));
  };
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Unit a[BLOCKS];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const int depth = 8 * step + threadIdx.x % 4;
      const auto near = pair_at(block, depth), far = pair_at(block, depth + 4);
      a[block] = {near.at[0], near.at[1], far.at[0], far.at[1]};
    }
    wgmma_begin();
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
      wgmma<Factor, false>(sums[block], a[block], b.at(2 * step));
    wgmma_commit();
    wgmma_wait<1>();
    if (step == 0) used.settle_after_loads();
  }
}

// The epilogue of `[columns, rows]`, whose rows are even in number.
template <int BLOCKS, int HALF_N>
DEVICE void store_swapped(const Params& p, const float (&sums)[BLOCKS][HALF_N], Index split,
                          Index row, Index column, int phase) {
  row += swapped_row();
  column += threadIdx.x % 4 * 2;
  constexpr int GROUP = Epilogue::LOADS == 0 ? 1 : 8;
  finish_loose_runs<BLOCKS * HALF_N / 2, GROUP, 2>(p, split, [&](int n, auto& run) {
    const int i = n / BLOCKS, block = n % BLOCKS;
    const Index line = column + i / 2 * 8 + i % 2, own = pixel_of_phase(p, line, phase);
    const Index channel = row + block * 64;
    run.is_vector = line < p.columns && (PHASES == 1 || own >= 0) && channel < p.rows;
    run.places[0] = {own * p.rows + channel, run.is_vector};
    run.places[1] = {own * p.rows + channel + 1, run.is_vector};
    run.evaluate(
        p, [&](int, int e) { return sums[block][i / 2 * 4 + i % 2 + 2 * e]; },
        [&](int e) { return smaller<Index>(channel + e, p.rows - 1); });
  });
}
