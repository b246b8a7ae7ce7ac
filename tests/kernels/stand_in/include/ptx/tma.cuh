// Stands in for kernels/ptx/tma.cuh.
#pragma once

#include "common/types.cuh"

namespace stand_in {
void await_box_stores(unsigned pending);
}

inline void prefetch_tensor_map(const TensorMap&) {}
void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier);
void load_box(u32 target, const TensorMap& map, int inner, int outer, u32 barrier);
void load_box_to_pair(u32 target, const TensorMap& map, int inner, int outer, u32 barrier);
void store_box(const TensorMap& map, int inner, int outer, u32 source);

template <int PENDING>
void await_box_stores() {
  stand_in::await_box_stores(PENDING);
}
