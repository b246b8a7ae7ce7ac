// Hopper's barriers in shared memory, and its clusters. Barriers are named by shared address.
#pragma once

#include "common/types.cuh"

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to the copy engine and the cluster.
DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier of the same address in the cluster's block `rank`.
DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "  mapa.shared::cluster.u32 remote, %0, %1;\n"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Arrives, and holds the phase open until bulk copies have delivered `bytes`.
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Stores 16 bytes in the cluster's block `rank`, and reports them to its barrier as a copy would.
DEVICE void send_floats(u32 target, const float* four, u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "  mapa.shared::cluster.u32 target, %0, %2;\n"
      "  mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [target], {%3, %4, %5, %6}, [barrier]; }" ::"r"(target),
      "r"(barrier), "r"(rank), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// Waits for the end of the phase of this parity. On a new barrier, parity 1 has already ended.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "  retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "  @!ended bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's stores to shared memory before reads by `wgmma` or the copy engine.
DEVICE void fence_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// `__syncthreads` for one warpgroup. Each has its own `name`, from 1 to 15.
DEVICE void sync_warpgroup(u32 name) { asm volatile("bar.sync %0, 128;" ::"r"(name) : "memory"); }

// Waits for every thread of the cluster. It orders only what `fence_barrier_init` has released,
// which spares a memory barrier.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
