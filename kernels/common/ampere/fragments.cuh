// A warp's factors for two units of depth, in registers.
#pragma once

#include "common/values.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

// SLABS slabs of 16 rows, by STRIPS strips of 8 columns. One `ldmatrix` brings a slab, or two
// strips.
template <int SLABS, int STRIPS>
struct Fragments {
  static constexpr int PAIRS = ceil_div(STRIPS, 2);

  Unit slabs[SLABS], pairs[PAIRS];

  // Adds the products to the four sums at each `sums_of(slab, strip)`.
  template <class SumsOf>
  DEVICE void multiply(SumsOf sums_of) const {
#pragma unroll
    for (int n = 0; n < SLABS * STRIPS; ++n) {
      // Going back and forth lets each instruction reuse an operand of the one before.
      const int strip = n / SLABS, slab = strip % 2 == 0 ? n % SLABS : SLABS - 1 - n % SLABS;
      const u32* columns = pairs[strip / 2].at + strip % 2 * 2;
      mma<Factor>(sums_of(slab, strip), slabs[slab], columns[0], columns[1]);
    }
  }
};

// A slot in a ring of STAGES stages of BYTES bytes, which starts at byte FIRST of shared memory.
template <int STAGES, int BYTES, int FIRST = 0>
struct Slot {
  static constexpr int END = FIRST + STAGES * BYTES;
  static_assert(END <= SHARED_BYTES, "the ring must fit");

  u32 offset = FIRST;

  DEVICE u8* bytes() const { return shared_memory() + offset; }
  DEVICE u32 address() const { return shared_address(shared_memory()) + offset; }
  DEVICE void advance() { offset = offset == END - BYTES ? FIRST : offset + BYTES; }
};
