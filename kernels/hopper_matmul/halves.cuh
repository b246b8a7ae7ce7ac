// Split-K with no second launch: the two blocks of a cluster each sum half of one tile's depth.
//
// Each warp has the same rows as its twin in the other block. One of the two sends its sums to the
// place of the other's spent stages, and that one adds them and finishes the rows.
//
//   warp       0        1        2        3
//   block 0    adds     sends    adds     sends
//   block 1    sends    adds     sends    adds
#pragma once

#include "common/hopper/pipeline.cuh"

template <int WARPS, int RING_BYTES>
struct Halves {
  // Its one stage is the block's whole ring. `empty` is about the other block's.
  using Inbox = Ring<1, Ring<STAGES>::END>;

  static DEVICE void init() { Inbox::init(WARPS / 2, WARPS); }

  static DEVICE bool adds(int warp) { return warp % 2 == blockIdx.x % 2; }

  // After the warp's last product.
  template <int BLOCKS, int N>
  static DEVICE void join(float (&sums)[BLOCKS][N], int warp, bool has_rows) {
    using Four = Vector<float, 4>;
    constexpr int UNITS = BLOCKS * N / 4, PITCH = 32 * sizeof(Unit);
    static_assert(WARPS / 2 * UNITS * PITCH <= RING_BYTES, "the sums must fit");
    const int lane = threadIdx.x % 32, other = 1 - blockIdx.x % 2;
    const u8* place = shared_memory() + warp / 2 * UNITS * PITCH + lane * sizeof(Unit);
    const auto four = [&](int unit) { return sums[unit * 4 / N] + unit * 4 % N; };
    const Inbox inbox;
    if (lane == 0) barrier_arrive_at(inbox.empty(), other);

    if (!adds(warp)) {
      barrier_wait(inbox.empty(), 0);
      if (!has_rows) return;
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit)
        send_floats(shared_address(place + unit * PITCH), four(unit), inbox.full(), other);
      return;
    }
    if (lane == 0) barrier_arrive_expecting(inbox.full(), has_rows ? UNITS * PITCH : 0);
    inbox.await_full();
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const Four sent = has_rows ? load<Four>(place + unit * PITCH) : Four{};
#pragma unroll
      for (int i = 0; i < 4; ++i) four(unit)[i] += sent.at[i];
    }
  }
};
