// Rings of stages in shared memory between producer and consumer warpgroups.
#pragma once

#include "common/values.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/wgmma.cuh"

// The barriers take the end of shared memory. The last two places are share.cuh's.
constexpr int BARRIER_BYTES = 512, RING_BARRIERS = BARRIER_BYTES / 8 - 2;

DEVICE u32 barrier_address(int index) {
  return shared_address(shared_memory()) + SHARED_BYTES - BARRIER_BYTES + 8 * index;
}

// A thread's place in a ring. Producers and consumers each walk through every stage. The ring's
// barriers start at FIRST, after those of `Turns`.
template <int STAGES, int FIRST = 2>
struct Ring {
  static constexpr int END = FIRST + 2 * STAGES;
  static_assert(END <= RING_BARRIERS, "too many stages for their barriers");

  int stage = 0;
  u32 parity = 0;

  // By one thread, before the block synchronises.
  static DEVICE void init(int arrivals_to_fill, int arrivals_to_empty) {
    for (Ring ring; ring.parity == 0; ring.advance()) {
      barrier_init(ring.full(), arrivals_to_fill);
      barrier_init(ring.empty(), arrivals_to_empty);
    }
    fence_barrier_init();
  }

  DEVICE u32 full() const { return barrier_address(FIRST + stage); }
  DEVICE u32 empty() const { return barrier_address(FIRST + STAGES + stage); }
  DEVICE void await_full() const { barrier_wait(full(), parity); }
  DEVICE void await_empty() const { barrier_wait(empty(), parity ^ 1); }

  // Until the stage before this one has been handed back.
  DEVICE void await_prior_empty() const {
    barrier_wait(stage == 0 ? empty() + 8 * (STAGES - 1) : empty() - 8, parity ^ (stage == 0));
  }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 stages) {
    stages += stage;
    stage = stages % STAGES;
    parity ^= stages / STAGES % 2;
  }
};

// A thread tells the consumers that it has stored its part of a stage. If one lane spoke for its
// warp, racecheck could not follow the order.
DEVICE void publish(u32 full) {
  fence_async_reads();
  barrier_arrive(full);
}

// A stage that a warp has still to hand back, to each of the LOADERS blocks that fill it.
template <int LOADERS = 1>
struct Release {
  u32 empty = 0;

  DEVICE void settle() {
    const int lane = threadIdx.x % 32;
    if (LOADERS == 1 && empty != 0 && lane == 0) barrier_arrive(empty);
    if (LOADERS > 1 && empty != 0 && lane < LOADERS) barrier_arrive_at(empty, lane);
    empty = 0;
  }

  // For a stage that the lanes read themselves, since only one of them arrives.
  DEVICE void settle_after_loads() {
    __syncwarp();
    settle();
  }
};

// Two consumers that own whole tiles multiply in turns, so one's epilogue hides behind the other's
// products. The turns also keep a consumer from waiting on a stage that is a lap ahead.
struct Turns {
  int consumer;
  u32 parity;

  static DEVICE u32 barrier(int consumer) { return barrier_address(consumer); }

  static DEVICE void init() {
    barrier_init(barrier(0), WARPGROUP / 32);
    barrier_init(barrier(1), WARPGROUP / 32);
  }

  DEVICE explicit Turns(int consumer) : consumer(consumer), parity(consumer ^ 1) {}

  DEVICE void await() {
    barrier_wait(barrier(consumer), parity);
    parity ^= 1;
  }

  DEVICE void pass() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier(consumer ^ 1));
  }
};

// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform_warp_index() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

// Moves a warpgroup from the registers that every thread starts with to `REGISTERS`.
template <int REGISTERS>
DEVICE void set_registers() {
  constexpr int AT_ENTRY = 65536 / THREADS / 8 * 8;
  if constexpr (THREADS > 256 && REGISTERS < AT_ENTRY) shrink_registers<REGISTERS>();
  if constexpr (THREADS > 256 && REGISTERS > AT_ENTRY) grow_registers<REGISTERS>();
}

template <int BLOCKS, int N>
DEVICE void pin_registers(float (&sums)[BLOCKS][N]) {
#pragma unroll
  for (int i = 0; i < BLOCKS * N; ++i) pin_register(sums[i / N][i % N]);
}

// Where `wgmma` finds a factor in shared memory.
struct Descriptor {
  u32 low, high;

  // `leading` and `stride` are the PTX ISA's two byte offsets. Lines of 32, 64 or 128 bytes are
  // swizzled, by their addresses, so a factor may start on any line.
  static DEVICE Descriptor of(u32 address, u32 leading, u32 stride, u32 line_bytes = sizeof(Unit)) {
    const u32 swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : line_bytes == 32 ? 3 : 0;
    return {(address & 0x3FFFF) >> 4 | leading >> 4 << 16, stride >> 4 | swizzle << 30};
  }

  DEVICE u64 at(int units) const { return u64(high) << 32 | (low + units); }
};
