// partials[splits, PRODUCTS, elements] -> result[elements], with the epilogue.
//
// The result is dense and each part is laid out like it. A thread takes VECTOR adjacent elements.
#include "common/epilogue.cuh"
#include "common/split_sums.cuh"
#include "ptx/grid.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  const Index first = (Index(blockIdx.x) * LANES + Index(threadIdx.x % LANES)) * VECTOR;
  const Index parts = first < p.elements ? p.splits : 0;
  Vector<Sum, VECTOR> totals[PRODUCTS];
#pragma unroll
  for (int product = 0; product < PRODUCTS; ++product) {
    const Sum* partials = p.partials + product * p.elements + first;
    totals[product] = add_parts<VECTOR>(partials, PRODUCTS * p.elements, parts);
  }
  if (parts == 0 || threadIdx.x >= LANES) return;

  Sum results[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const Index channel = (first + i) / p.channel_stride % p.channels;
#pragma unroll
    for (int n = 0; n < PRODUCTS; ++n) totals[n].at[i] += bias_of(p, n, channel);
    results[i] = combine(totals[0].at[i], totals[PRODUCTS - 1].at[i]);
  }
  store(p.result + first, narrow<Element>(results));
  if constexpr (SAVES_PRODUCTS) {
#pragma unroll
    for (int product = 0; product < PRODUCTS; ++product) {
      store(saved_product(p, product) + first, narrow<Element>(totals[product].at));
    }
  }
}
