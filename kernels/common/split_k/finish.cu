// The second launch of split-K: partials[splits, PRODUCTS, elements] -> the epilogue's results.
//
// The result is dense and each part is laid out like it. A thread takes VECTOR adjacent elements.
//
// Expects
//   VECTOR, p.splits
//   p.channels, p.channel_stride          of the result
#include "common/fusion/epilogue.cuh"
#include "common/split_k/add_parts.cuh"
#include "ptx/grid.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  const Index first = (Index(blockIdx.x) * p.lanes + own_lane(p)) * VECTOR;
  const Index parts = first < p.elements ? p.splits : 0;
  const bool finishes = parts > 0 && threadIdx.x < p.lanes;
  const auto inputs = Epilogue::fetch<VECTOR>(p, {first, finishes});
  Epilogue::Terms terms[VECTOR];
  Sum biases[PRODUCTS][VECTOR];
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    const Index channel = (first + e) / p.channel_stride % p.channels;
    terms[e] = Epilogue::terms_of(p, channel);
#pragma unroll
    for (int n = 0; n < PRODUCTS; ++n) biases[n][e] = bias_of(p, n, channel);
  }
  Vector<Sum, VECTOR> totals[PRODUCTS];
#pragma unroll
  for (int n = 0; n < PRODUCTS; ++n) {
    const Sum* partials = p.partials + n * p.elements + first;
    totals[n] = add_parts<Sum, VECTOR>(p, partials, PRODUCTS * p.elements, parts);
  }
  if (!finishes) return;
  const auto value_of = [&](int n, int e) { return totals[n].at[e] + biases[n][e]; };
  Epilogue::write<VECTOR>(
      p, {first, true},
      Epilogue::evaluate<VECTOR>(p, inputs, value_of, [&](int e) { return terms[e]; }));
}
