// channel_sums[group][part][SUMS][channels] -> some of a fusion's sums, each [groups, channels].
// A group is an image, or all images. The parts are added in float64, in a fixed order.
//
// A block takes `p.lanes` channels of one sum and one group, and its slices share the parts.
//
// Expects
//   SUMS, p.channel_tiles
//   OWN_SUMS, for_each_sum, p.sum         visits each of this launch's sums: its number among
//                                         those, its number among all, and its tensor
//   p.channel_sums, p.summed_channels,    the first tensor above, and its sizes
//   p.group_parts
#include "common/split_k/add_parts.cuh"
#include "ptx/grid.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  Index group = blockIdx.x;
  const Index channel = take_digit(group, p.channel_tiles) * p.lanes + own_lane(p);
  const int own = take_digit(group, OWN_SUMS);
  const Index pitch = SUMS * p.summed_channels;
  const auto* first = p.channel_sums + group * p.group_parts * pitch + channel;
  for_each_sum(p, [&](int place, int sum, auto*) {
    if (place == own) first += sum * p.summed_channels;
  });
  await_prior_grid();
  release_next_grid();

  const Index parts = channel < p.summed_channels ? p.group_parts : 0;
  const double total = add_parts<double, 1>(p, first, pitch, parts).at[0];
  if (parts == 0 || threadIdx.x >= p.lanes) return;
  for_each_sum(p, [&](int place, int, auto* tensor) {
    if (place == own) convert(tensor[group * p.summed_channels + channel], total);
  });
}
