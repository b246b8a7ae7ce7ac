// Stands in for kernels/ptx/tma.cuh.
#pragma once

#include "common/types.cuh"

struct Delivery {
  u32 target, barrier;
  bool is_last_use;
};

namespace stand_in {
void load_box(const Delivery& to, bool to_pair, const TensorMap& map, int x, int y, int z);
void load_windows(const Delivery& to, bool to_pair, const TensorMap& map, int channel, int image,
                  const int (&corner)[3], const u16 (&tap)[3]);
void load_patch(const Delivery& to, bool to_pair, const TensorMap& map, int channel, int image,
                const int (&corner)[3]);
void await_box_stores(unsigned pending);
}  // namespace stand_in

template <bool TO_PAIR>
void load_box(const Delivery& to, const TensorMap& map, int x, int y, int z = 0) {
  stand_in::load_box(to, TO_PAIR, map, x, y, z);
}

template <bool TO_PAIR, bool VOLUME>
void load_windows(const Delivery& to, const TensorMap& map, int channel, int image,
                  const int (&corner)[3], const u16 (&tap)[3]) {
  stand_in::load_windows(to, TO_PAIR, map, channel, image, corner, tap);
}

template <bool TO_PAIR = false>
void load_patch(const Delivery& to, const TensorMap& map, int channel, int image,
                const int (&corner)[3]) {
  stand_in::load_patch(to, TO_PAIR, map, channel, image, corner);
}

inline void prefetch_tensor_map(const TensorMap&) {}
inline void prefetch_box(const TensorMap&, int, int) {}
void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier);
void store_box(const TensorMap& map, int x, int y, u32 source, bool is_last_use);
void store_box(const TensorMap& map, int x, int y, int z, u32 source, bool is_last_use);
void store_bulk(void* target, u32 source, u32 bytes);

template <int PENDING>
void await_box_stores() {
  stand_in::await_box_stores(PENDING);
}
