// input[256] * weight[1] -> result[256], by a detour, with the mistakes that the host asks for.
#include "ptx/barrier.cuh"
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ Params p) {
  float* copied = reinterpret_cast<float*>(shared_memory());
  float* products = copied + THREADS;
  const u32 barrier = shared_address(products + THREADS), bytes = THREADS * sizeof(float);
  const int own = threadIdx.x;
  if (!IGNORES_THE_PRIOR_GRID) await_prior_grid();

  if (own == 0) {
    barrier_init(barrier, 1);
    barrier_arrive_expecting(barrier, bytes + 16 * EXPECTS_TOO_MANY_BYTES);
    load_bulk(shared_address(copied), p.input, bytes, barrier);
  }
  __syncthreads();
  if (!SKIPS_THE_COPY_BARRIER) barrier_wait(barrier, 0);
  float value = READS_PAST_THE_END ? p.input[own + 1] : copied[own];
  if (IS_MISALIGNED) value = reinterpret_cast<Vector<float, 2>*>(p.input + own)->at[0];
  if (ROUNDS_TO_TF32) value = __uint_as_float(round_to_tf32(__float_as_uint(value)));
  if (WRITES_AN_ARGUMENT) p.input[own] = 0;
  products[own + OVERRUNS_SHARED_MEMORY * SHARED_BYTES] = value * p.weight[0];

  if (!SKIPS_THE_FENCE) fence_async_reads();
  if (!SKIPS_THE_BLOCK_BARRIER) __syncthreads();
  const int other = THREADS - 1 - own;
  if (!SKIPS_AN_ELEMENT || other != 7) p.result[other] = products[other];

  __syncthreads();
  float sums[4] = {};  // Unused: the tensor cores only have to read what was stored.
  const u64 descriptor = shared_address(products) >> 4;
  wgmma_begin();
  wgmma<tf32, false, false>(sums, descriptor, descriptor);
  wgmma_commit();
  wgmma_wait<0>();
}
