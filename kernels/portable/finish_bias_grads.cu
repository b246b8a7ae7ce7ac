// partials[parts, 2, channels] -> the gradients of the two biases, [channels].
#include "common/split_sums.cuh"
#include "ptx/grid.cuh"

DEVICE void finish(const Params& p, int product, Element* result) {
  const Index channel = Index(blockIdx.x) * LANES + Index(threadIdx.x % LANES);
  const Index parts = channel < p.channels ? p.parts : 0;
  const Sum* first = p.partials + product * p.channels + channel;
  const Sum total = add_parts<1>(first, 2 * p.channels, parts).at[0];
  if (parts > 0 && threadIdx.x < LANES) result[channel] = narrow<Element>(total);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  if constexpr (SUMS_VALUE_GRAD) finish(p, 0, p.bias_grad);
  if constexpr (SUMS_UP_GRAD) finish(p, 1, p.up_bias_grad);
}
