// Stands in for kernels/ptx/grid.cuh.
#pragma once

#include "common/types.cuh"

void await_prior_grid();
inline void release_next_grid() {}
inline void follow_own_grid() { await_prior_grid(); }
