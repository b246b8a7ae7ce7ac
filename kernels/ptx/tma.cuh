// Hopper's copy engine. One thread starts a copy; a load reports its bytes to a barrier.
#pragma once

#include "common/types.cuh"

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Addresses and size are multiples of 16.
DEVICE void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

DEVICE void load_box(u32 target, const TensorMap& map, int inner, int outer, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(target),
      "l"(&map), "r"(inner), "r"(outer), "r"(barrier)
      : "memory");
}

// Delivers the box to the same address, and barrier, in both blocks of a cluster of two.
DEVICE void load_box_to_pair(u32 target, const TensorMap& map, int inner, int outer, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "h"(u16(0b11))
      : "memory");
}

// Stores the part of the box that lies inside the tensor, as one group for `await_box_stores`.
DEVICE void store_box(const TensorMap& map, int inner, int outer, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(inner), "r"(outer), "r"(source)
      : "memory");
}

// Waits until all but this thread's last `PENDING` stores have read their shared memory.
template <int PENDING>
DEVICE void await_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
