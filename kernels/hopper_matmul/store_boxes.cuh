// A warp's 16 rows of a tile, finished in `wgmma`'s fragments, to global memory.
//
// They pass through a ring of STORE_SLOTS boxes of 16 swizzled lines of 128 bytes. TMA stores a box
// when the result's rows are aligned; otherwise the warp does, STORE_VECTOR values a lane.
//
// Expects
//   STORES_BY_TMA, STORE_SLOTS, STORE_VECTOR
//   p.streams_result                      whether L2 should drop it first
#pragma once

#include "common/hopper/pipeline.cuh"
#include "common/lined/phases.cuh"
#include "ptx/tma.cuh"

constexpr int LINE_BYTES = 128;
constexpr int SLOT_BYTES = 16 * LINE_BYTES;

// Rows are then channels, and columns the pixels of one image after another, in whole boxes.
constexpr bool STORES_PLANES = WEIGHT_FORM == Form::planes;

// A split leaves its sums unrounded.
using Stored = Choose<SPLIT, float, Element>;

class BoxStore {
  static constexpr int BOX_COLUMNS = LINE_BYTES / sizeof(Stored);

 public:
  DEVICE BoxStore(const Params& p, u8* slots) : p_(p), slots_(slots) {}

  // `value_of(i)` is element `i` of the lane's fragment of 16 by WIDTH values.
  template <int WIDTH, class ValueOf>
  DEVICE void put(Stored* matrix, const TensorMap& map, Index row, Index column, int phase,
                  ValueOf value_of) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int next = 0; next < WIDTH; next += BOX_COLUMNS) {
      // TMA's boxes are all as wide, so the last one goes back over some of the one before.
      const int box = STORES_BY_TMA ? smaller(next, WIDTH - BOX_COLUMNS) : next;
      u8* slot = claim_slot();
      const int width = smaller(BOX_COLUMNS, WIDTH - box);
#pragma unroll
      for (int pair = 0; pair < BOX_COLUMNS / 4; ++pair) {
        if (pair * 4 >= width) break;
        const float values[2] = {value_of(box / 2 + 2 * pair), value_of(box / 2 + 2 * pair + 1)};
        store(place(slot, pair % 2 * 8 + lane / 4, pair / 2 * 8 + lane % 4 * 2),
              narrow<Stored>(values));
      }
      if constexpr (STORES_BY_TMA) {
        fence_async_reads();
        __syncwarp();
        if (lane == 0) send_out(p_, slot, map, row, column + box);
      } else {
        __syncwarp();
        copy_out(slot, matrix, row, column + box, phase, width);
      }
    }
  }

  // Shared memory must outlast the stores that read it.
  DEVICE void drain() const {
    if (STORES_BY_TMA && threadIdx.x % 32 == 0) await_box_stores<0>();
  }

 private:
  static DEVICE u8* place(u8* slot, int line, int column) {
    return slot + line * LINE_BYTES + (column * sizeof(Stored) ^ line % 8 * sizeof(Unit));
  }

  DEVICE u8* claim_slot() {
    if (STORES_BY_TMA && threadIdx.x % 32 == 0) await_box_stores<STORE_SLOTS - 1>();
    __syncwarp();
    next_ = next_ + 1 == STORE_SLOTS ? 0 : next_ + 1;
    return slots_ + next_ * SLOT_BYTES;
  }

  template <class P>
  static DEVICE void send_out(const P& p, u8* slot, const TensorMap& map, Index row, Index column) {
    if constexpr (STORES_PLANES) {
      const int pixel = take_digit(column, p.image_pixels);
      store_box(map, pixel, row, column, shared_address(slot), p.streams_result);
    } else {
      store_box(map, column, row, shared_address(slot), p.streams_result);
    }
  }

  DEVICE void copy_out(u8* slot, Stored* matrix, Index row, Index column, int phase,
                       int width) const {
    using Run = Vector<Stored, STORE_VECTOR>;
    constexpr int RUNS = BOX_COLUMNS / STORE_VECTOR;
    const int lines = smaller<Index>(16, p_.rows - row);
    width = smaller<Index>(width, p_.columns - column);
#pragma unroll 8
    for (int step = 0; step < 16 * RUNS / 32; ++step) {
      const int run = step * 32 + threadIdx.x % 32;
      const int line = run / RUNS, first = run % RUNS * STORE_VECTOR;
      const Run values = load<Run>(place(slot, line, first));
      const Index own = pixel_of_phase(p_, row + line, phase);
      if (line < lines && first < width && (PHASES == 1 || own >= 0)) {
        store(matrix + column + first + own * p_.columns, values);
      }
    }
  }

  const Params& p_;
  u8* const slots_;
  int next_ = 0;
};
