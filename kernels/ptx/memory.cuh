// Shared memory, and loads that C++ cannot spell.
#pragma once

#include "common/types.cuh"

// The block's dynamic shared memory, aligned to 1,024 bytes.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return dynamic_shared;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// For data that is read once: it stays out of L1, and L2 fetches 256 bytes at a time.
DEVICE Unit load_streaming(const void* address) {
  Unit unit;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.at[0]), "=r"(unit.at[1]), "=r"(unit.at[2]), "=r"(unit.at[3])
               : "l"(address));
  return unit;
}

// For a word that another block of the launch reads or writes meanwhile.
DEVICE u64 load_relaxed(const u64* address) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

DEVICE void store_relaxed(u64* address, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

DEVICE u64 cache_policy(bool drops_first) {
  constexpr u64 EVICT_FIRST = 0x12F0000000000000, EVICT_NORMAL = 0x1000000000000000;
  return drops_first ? EVICT_FIRST : EVICT_NORMAL;
}

// With `is_last_use`, L2 writes the unit back before others.
DEVICE void store_streaming(void* address, const Unit& unit, bool is_last_use) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address),
               "r"(unit.at[0]), "r"(unit.at[1]), "r"(unit.at[2]), "r"(unit.at[3]),
               "l"(cache_policy(is_last_use))
               : "memory");
}

// A store under a predicate. Around a branch, the work of neighbouring stores could not overlap.
DEVICE void store_unit_if(bool condition, void* address, const Unit& unit) {
  asm volatile(
      "{ .reg .pred stores;\n"
      "  setp.ne.u32 stores, %5, 0;\n"
      "  @stores st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
      "r"(unit.at[0]), "r"(unit.at[1]), "r"(unit.at[2]), "r"(unit.at[3]), "r"(u32(condition))
      : "memory");
}

// Starts a copy of 8 or 16 bytes to shared memory, which takes no register while it is in flight.
// A source that does not exist is not read, and gives zeros.
template <int BYTES>
DEVICE void copy_async(void* target, const void* source, bool exists) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(exists ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(exists ? 8 : 0)
                 : "memory");
  }
}

// A unit's copy under a predicate. Behind a branch, its address could not be worked out between
// other instructions.
DEVICE void copy_unit_if(bool condition, void* target, const void* source, bool exists = true) {
  asm volatile(
      "{ .reg .pred copies;\n"
      "  setp.ne.u32 copies, %3, 0;\n"
      "  @copies cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(shared_address(target)),
      "l"(source), "r"(exists ? 16 : 0), "r"(u32(condition))
      : "memory");
}

// Closes a group of this thread's copies, which may be empty.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last `PENDING` groups.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Starts to bring an address into L2.
DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A warp reads four matrices of 8 units. Lane `l` gives the address of row `l % 8` of matrix
// `l / 8`, and gets word `l % 4` of row `l / 4` of each.
DEVICE Unit load_matrices(u32 row_address) {
  Unit unit;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.at[0]), "=r"(unit.at[1]), "=r"(unit.at[2]), "=r"(unit.at[3])
               : "r"(row_address)
               : "memory");
  return unit;
}

// As `load_matrices`, with each matrix of 16-bit values transposed.
DEVICE Unit load_matrices_transposed(u32 row_address) {
  Unit unit;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.at[0]), "=r"(unit.at[1]), "=r"(unit.at[2]), "=r"(unit.at[3])
               : "r"(row_address)
               : "memory");
  return unit;
}

// The inverse of `load_matrices`. sm_90 and later.
DEVICE void store_matrices(u32 row_address, const Unit& unit) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(unit.at[0]), "r"(unit.at[1]), "r"(unit.at[2]), "r"(unit.at[3])
      : "memory");
}

// The inverse of `load_matrices_transposed`. sm_90 and later.
DEVICE void store_matrices_transposed(u32 row_address, const Unit& unit) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(unit.at[0]), "r"(unit.at[1]), "r"(unit.at[2]), "r"(unit.at[3])
      : "memory");
}

// Hides a value from the compiler, which then computes what follows from it where it is used,
// instead of keeping it all in registers across a loop.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE long long opaque(long long value) {
  asm volatile("" : "+l"(value));
  return value;
}
