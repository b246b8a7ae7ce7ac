// Stands in for kernels/ptx/barrier.cuh.
#pragma once

#include "common/types.cuh"

void barrier_init(u32 barrier, u32 arrivals);
inline void fence_barrier_init() {}
void barrier_arrive(u32 barrier);
void barrier_arrive_at(u32 barrier, u32 rank);
void barrier_arrive_expecting(u32 barrier, u32 bytes);
void send_floats(u32 target, const float* four, u32 barrier, u32 rank);
void barrier_wait(u32 barrier, u32 parity);
void fence_async_reads();
void cluster_sync();

namespace stand_in {
void named_barrier(u32 name, u32 threads);
}

inline void sync_warpgroup(u32 name) { stand_in::named_barrier(name, 128); }
