// Stands in for kernels/ptx/memory.cuh.
#pragma once

#include "common/types.cuh"

u8* shared_memory();
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
inline Unit load_streaming(const void* address) { return *static_cast<const Unit*>(address); }
inline void store_relaxed(u64* address, u64 word) { *address = word; }
inline void prefetch_to_l2(const void*) {}
inline int opaque(int value) { return value; }
inline long long opaque(long long value) { return value; }
Unit load_matrices(u32 row_address);
Unit load_matrices_transposed(u32 row_address);
#if __CUDA_ARCH__ >= 900
void store_matrices(u32 row_address, const Unit& unit);
void store_matrices_transposed(u32 row_address, const Unit& unit);
#endif

namespace stand_in {
void let_other_warps_run();
}

// What it waits for may come from the cluster's other block.
inline u64 load_relaxed(const u64* address) {
  stand_in::let_other_warps_run();
  return *address;
}

inline void store_streaming(void* address, const Unit& unit, bool) {
  *static_cast<Unit*>(address) = unit;
}

inline void store_unit_if(bool condition, void* address, const Unit& unit) {
  if (condition) *static_cast<Unit*>(address) = unit;
}

// A copy leaves NaN at its target until the wait for its group. Only a cluster's blocks run at
// once.
namespace stand_in {
struct Copies {
  static constexpr unsigned MOST = 128;
  struct Copy {
    u32* target;
    Unit words;
    unsigned bytes, group;
  } ring[MOST];
  unsigned started, landed, group;
};

inline Copies& own_copies() {
  static Copies all[2][1024];
  return all[blockIdx.x % 2][threadIdx.x];
}
}  // namespace stand_in

template <int BYTES>
void copy_async(void* target, const void* source, bool exists) {
  auto& copies = stand_in::own_copies();
  if (copies.started - copies.landed == copies.MOST) stand_in::fail("too many copies in flight");
  auto& copy = copies.ring[copies.started++ % copies.MOST];
  copy = {static_cast<u32*>(target), {}, BYTES, copies.group};
  using Words = Vector<u32, BYTES / 4>;
  if (exists) *reinterpret_cast<Words*>(&copy.words) = *static_cast<const Words*>(source);
  for (u32& word : static_cast<Words*>(target)->at) word = ~0u;
}

inline void copy_unit_if(bool condition, void* target, const void* source, bool exists = true) {
  if (condition) copy_async<sizeof(Unit)>(target, source, exists);
}

inline void commit_copies() { ++stand_in::own_copies().group; }

template <int PENDING>
void await_copies() {
  auto& copies = stand_in::own_copies();
  for (; copies.landed != copies.started; ++copies.landed) {
    const auto& copy = copies.ring[copies.landed % copies.MOST];
    if (copy.group + PENDING >= copies.group) break;
    for (unsigned i = 0; i < copy.bytes / 4; ++i) copy.target[i] = copy.words.at[i];
  }
}
