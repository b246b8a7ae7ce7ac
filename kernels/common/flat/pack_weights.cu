// weight[K, C, T, R, S], with any strides -> packed[slice][chunk][tap][unit][row][16 bytes], which
// a convolution's kernel copies as it lies. A thread makes one unit.
//
// A row and a channel each have their phases, and with the tap those name one element of the
// filter, or none. Merged groups make a matrix of diagonal blocks. The tile's sizes are run-time
// values, so that a layer's candidates share this kernel.
//
// Expects
//   p.source, p.target                    the two views' foldings
//   MERGED, PAIRS_ROWS                    the groups that run as one; see scatter.cuh
//   ROW_TURN, UNIT_TURN                   which digit of a thread's index each is
//   FOLLOWS_PIXELS                        whether the launch before packs the source
//   p.weight, p.row_stride, p.channel_stride, p.group_stride, p.filter_stride
//   p.packed, p.units, p.row_tiles, p.tile_rows, p.row_pairs, p.chunks, p.chunk_units,
//   p.phase_units
//   p.filter, p.dilation, p.taps          of the filter, and of its flat form
//   p.reach_origin, p.reach_by_channel,   an element's distance from the filter's first, by the
//   p.reach_by_row, p.reach_by_tap        phases and the tap
#include "common/flat/view.cuh"
#include "ptx/grid.cuh"

using Source = Params::Source;
using Target = Params::Target;

constexpr int TAPS = Params::taps(0) * Params::taps(1) * Params::taps(2);

struct PackedPlace {
  Index group, target_phase, row, source_phase, unit, tap;
};

// Neighbouring threads follow the weight's memory, apart from pairs of rows, which fill a sector.
DEVICE PackedPlace place_of(const Params& p, Index index) {
  PackedPlace place;
  place.row = take_digit(index, 2);
  const auto take_row = [&] { place.row += 2 * take_digit(index, p.row_pairs); };
  const auto take_unit = [&] { place.unit = take_digit(index, p.phase_units); };
  const auto take_tap = [&] {
    place.source_phase = take_digit(index, Source::outer_phases);
    place.target_phase = take_digit(index, Target::outer_phases);
    place.tap = take_digit(index, TAPS);
  };
#pragma unroll
  for (int turn = 0; turn < 3; ++turn) {
    if (turn == ROW_TURN) take_row();
    if (turn == UNIT_TURN) take_unit();
    if (turn != ROW_TURN && turn != UNIT_TURN) take_tap();
  }
  place.group = index;
  return place;
}

DEVICE Element weight_at(const Params& p, const PackedPlace& place, Index folded_channel) {
  const Index folded_row = PAIRS_ROWS ? paired_row(place.row) : place.row;
  const Unfolded row = unfold<Target>(place.target_phase, folded_row);
  const Unfolded channel = unfold<Source>(place.source_phase, folded_channel);
  Index row_member = row.channel, member = channel.channel, tap = place.tap;
  Index offset = take_digit(row_member, Target::channels / MERGED) * p.row_stride;
  offset += take_digit(member, Source::channels / MERGED) * p.channel_stride;
  offset += (place.group * MERGED + row_member) * p.group_stride;
  bool exists = folded_row < Target::folded_channels && folded_channel < Source::folded_channels &&
                (MERGED == 1 || member == row_member);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const Index reach = p.reach_origin(axis) + channel.phase[axis] * p.reach_by_channel(axis) +
                        row.phase[axis] * p.reach_by_row(axis) +
                        take_digit(tap, p.taps(axis)) * p.reach_by_tap(axis);
    exists &= within(reach, p.filter(axis) * p.dilation(axis)) && reach % p.dilation(axis) == 0;
    offset += reach / p.dilation(axis) * p.filter_stride(axis);
  }
  return exists ? p.weight[offset] : Element{};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  FOLLOWS_PIXELS ? follow_own_grid() : await_prior_grid();
  release_next_grid();

  const Index index = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (index < p.units) {
    const PackedPlace place = place_of(p, index);
    Vector<Element, UNIT_ELEMENTS> values;
#pragma unroll
    for (int i = 0; i < UNIT_ELEMENTS; ++i)
      values.at[i] = weight_at(p, place, place.unit * UNIT_ELEMENTS + i);
    Index row_tile = place.row, chunk = place.unit;
    const Index row = take_digit(row_tile, p.tile_rows), unit = take_digit(chunk, p.chunk_units);
    const Index slice =
        (place.group * Target::outer_phases + place.target_phase) * p.row_tiles + row_tile;
    chunk = slice * p.chunks + chunk * Source::outer_phases + place.source_phase;
    const Index line = (chunk * TAPS + place.tap) * Index(p.chunk_units) + unit;
    p.packed[line * Index(p.tile_rows) + row] = to_factors(reinterpret<Unit>(values));
  }
  if (FOLLOWS_PIXELS) await_prior_grid();
}
