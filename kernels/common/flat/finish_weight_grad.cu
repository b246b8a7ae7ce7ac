// The partial sums of filter_rows.cuh -> weight gradient[K, C, T, R, S], dense in any order.
//
// A thread adds the splits of four filters at one element. Threads follow the result's memory.
//
// Expects
//   p.splits, p.partials, p.rows, p.columns
//   FILTERS, MERGED, p.groups             of one group, the groups that ran as one, and all
//   FILTERS_FASTEST, CHANNELS_FASTEST, p.result, p.stride
#include "common/flat/filter_rows.cuh"
#include "common/split_k/add_parts.cuh"
#include "ptx/grid.cuh"

constexpr int CHANNELS = Source::channels / MERGED;
constexpr int OCTETS = ceil_div(FILTERS, 8);

struct FilterPlace {
  Index group, filter, channel, at[3];
};

DEVICE FilterPlace place_of(Index index) {
  FilterPlace place;
  place.filter = 4 * take_digit(index, 2);
  if (FILTERS_FASTEST) place.filter += 8 * take_digit(index, OCTETS);
  if (CHANNELS_FASTEST) place.channel = take_digit(index, CHANNELS);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) place.at[axis] = take_digit(index, Params::filter(axis));
  if (!CHANNELS_FASTEST) place.channel = take_digit(index, CHANNELS);
  if (!FILTERS_FASTEST) place.filter += 8 * take_digit(index, OCTETS);
  place.group = index;
  return place;
}

DEVICE Index row_of(const FilterPlace& place) {
  Index phase = 0, phases = 1, slot = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const Tap tap = tap_of(axis, place.at[axis]);
    slot = slot * slots(axis) + (Source::mixed(axis) ? tap.tap : place.at[axis]);
    if (Source::mixed(axis))
      phase = phase * Source::phases(axis) + tap.phase, phases *= Source::phases(axis);
  }
  const Index channel = place.group % MERGED * CHANNELS + place.channel;
  Index unit =
      Source::channels_fastest ? phase * Source::channels + channel : channel * phases + phase;
  const Index element = take_digit(unit, UNIT_ELEMENTS);
  return (unit * SLOTS + slot) * UNIT_ELEMENTS + element;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const FilterPlace place = place_of(Index(blockIdx.x) * p.lanes + own_lane(p));
  const bool exists = place.group < p.groups && place.filter < FILTERS;
  const Index column =
      place.group / MERGED * p.columns + place.group % MERGED * FILTERS + place.filter;
  const Index position = sizeof(Element) == 2 ? row_of(place) : paired_position(row_of(place));
  const float* first = p.partials + (column / 8 * p.rows + position) * 8 + column % 8;
  await_prior_grid();
  release_next_grid();

  const auto totals =
      add_parts<float, 4>(p, first, p.groups / MERGED * p.columns * p.rows, exists ? p.splits : 0);
  if (!exists || threadIdx.x >= p.lanes) return;
  Index offset = (place.group * FILTERS + place.filter) * p.stride(0) + place.channel * p.stride(1);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) offset += place.at[axis] * p.stride(2 + axis);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (place.filter + i < FILTERS)
      p.result[offset + i * p.stride(0)] = narrow<Element>(totals.at[i]);
  }
}
