// Hopper's copy engine. One thread starts a copy; a load reports its bytes to a barrier.
#pragma once

#include "ptx/memory.cuh"

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to bring a box into L2.
DEVICE void prefetch_box(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
               "r"(y)
               : "memory");
}

// Addresses and size are multiples of 16.
DEVICE void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Where a box goes. With TO_PAIR, both blocks of a cluster of two get it at the same addresses.
struct Delivery {
  u32 target, barrier;
  bool is_last_use;  // Lets L2 drop it first.
};

#define LOAD_TENSOR(mode, coordinates, offsets, ...)                                      \
  const u64 policy = cache_policy(to.is_last_use);                                        \
  if constexpr (TO_PAIR) {                                                                \
    LOAD_TENSOR_AS(mode ".multicast::cluster", coordinates, offsets ", %3", __VA_ARGS__); \
  } else {                                                                                \
    LOAD_TENSOR_AS(mode, coordinates, offsets, __VA_ARGS__);                              \
  }

#define LOAD_TENSOR_AS(mode, coordinates, rest, ...)                                   \
  asm volatile("cp.async.bulk.tensor." mode ".L2::cache_hint [%0], [%1, {" coordinates \
               "}], [%2]" rest ", %4;" ::"r"(to.target),                               \
               "l"(&map), "r"(to.barrier), "h"(u16(0b11)), "l"(policy), __VA_ARGS__    \
               : "memory")

#define TO_SHARED ".shared::cluster.global"
#define COUNTED ".mbarrier::complete_tx::bytes"

// Coordinates are innermost first.
template <bool TO_PAIR>
DEVICE void load_box(const Delivery& to, const TensorMap& map, int x, int y) {
  LOAD_TENSOR("2d" TO_SHARED COUNTED, "%5, %6", "", "r"(x), "r"(y))
}

template <bool TO_PAIR>
DEVICE void load_box(const Delivery& to, const TensorMap& map, int x, int y, int z) {
  LOAD_TENSOR("3d" TO_SHARED COUNTED, "%5, %6, %7", "", "r"(x), "r"(y), "r"(z))
}

// Channels from `channel` on, at `tap` in each of a run of windows. The first window's corner is
// at `corner` in `image`. Both lists are depth, height and width; only a VOLUME has the first.
template <bool TO_PAIR, bool VOLUME>
DEVICE void load_windows(const Delivery& to, const TensorMap& map, int channel, int image,
                         const int (&corner)[3], const u16 (&tap)[3]) {
  if constexpr (VOLUME) {
    LOAD_TENSOR("5d" TO_SHARED ".im2col" COUNTED, "%5, %6, %7, %8, %9", ", {%10, %11, %12}",
                "r"(channel), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]), "r"(image),
                "h"(tap[2]), "h"(tap[1]), "h"(tap[0]))
  } else {
    LOAD_TENSOR("4d" TO_SHARED ".im2col" COUNTED, "%5, %6, %7, %8", ", {%9, %10}", "r"(channel),
                "r"(corner[2]), "r"(corner[1]), "r"(image), "h"(tap[2]), "h"(tap[1]))
  }
}

// Channels from `channel` on, of the box whose first pixel is at `corner` in `image`.
template <bool TO_PAIR = false>
DEVICE void load_patch(const Delivery& to, const TensorMap& map, int channel, int image,
                       const int (&corner)[3]){
    LOAD_TENSOR("5d" TO_SHARED COUNTED, "%5, %6, %7, %8, %9", "", "r"(channel), "r"(corner[2]),
                "r"(corner[1]), "r"(corner[0]), "r"(image))}
#undef LOAD_TENSOR
#undef LOAD_TENSOR_AS
#undef TO_SHARED
#undef COUNTED

// Stores the part of the box that lies inside the tensor, as one group for `await_box_stores`.
DEVICE void store_box(const TensorMap& map, int x, int y, u32 source, bool is_last_use) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2}], [%3], %4;\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(source), "l"(cache_policy(is_last_use))
      : "memory");
}

DEVICE void store_box(const TensorMap& map, int x, int y, int z, u32 source, bool is_last_use) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3}], [%4], %5;\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source), "l"(cache_policy(is_last_use))
      : "memory");
}

// The same for bytes that lie together. Addresses and size are multiples of 16.
DEVICE void store_bulk(void* target, u32 source, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

// Waits until all but this thread's last `PENDING` stores have read their shared memory.
template <int PENDING>
DEVICE void await_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
