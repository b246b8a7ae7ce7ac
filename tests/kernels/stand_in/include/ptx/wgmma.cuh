// Stands in for kernels/ptx/wgmma.cuh.
#pragma once

#include "common/types.cuh"
#include "ptx/mma.cuh"

namespace stand_in {

// One thread's part in one instruction.
struct Wgmma {
  Format format;
  int columns;
  float* sums;
  bool a_in_registers, a_transposed, b_transposed;
  Unit a_registers;
  u64 a, b;
  bool replaces_sums = false;
};

void wgmma_issue(const Wgmma& instruction);
void wgmma_wait(unsigned pending);
void set_registers(int registers);

}  // namespace stand_in

template <class Factor, bool A_TRANSPOSED, bool B_TRANSPOSED, int HALF_N>
void wgmma(float (&sums)[HALF_N], u64 a, u64 b) {
  stand_in::wgmma_issue(
      {stand_in::FORMAT<Factor>, 2 * HALF_N, sums, false, A_TRANSPOSED, B_TRANSPOSED, {}, a, b});
}

template <class Factor, bool B_TRANSPOSED, int HALF_N>
void wgmma(float (&sums)[HALF_N], const Unit& a, u64 b) {
  stand_in::wgmma_issue(
      {stand_in::FORMAT<Factor>, 2 * HALF_N, sums, true, false, B_TRANSPOSED, a, 0, b});
}

template <int HALF_N>
void wgmma_anew(float (&sums)[HALF_N], const Unit& a, u64 b) {
  stand_in::wgmma_issue(
      {stand_in::Format::bf16, 2 * HALF_N, sums, true, false, false, a, 0, b, true});
}

void wgmma_begin();
void wgmma_commit();
inline void pin_register(float&) {}

template <int PENDING>
void wgmma_wait() {
  stand_in::wgmma_wait(PENDING);
}

template <int REGISTERS>
void shrink_registers() {
  stand_in::set_registers(REGISTERS);
}

template <int REGISTERS>
void grow_registers() {
  stand_in::set_registers(REGISTERS);
}
