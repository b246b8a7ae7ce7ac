// Overlap between one kernel's end and the next one's start. Before sm_90 there is none.
#pragma once

#include "common/types.cuh"

// Waits until the stream's earlier kernels have ended and their writes can be seen.
DEVICE void await_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and run as far as its `await_prior_grid`.
DEVICE void release_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Stands for `await_prior_grid` after one of the call's own kernels, which waited before it let
// this one start. The call's tensors are ready; what that kernel writes still has to be awaited.
DEVICE void follow_own_grid() {}
