// A convolution's tensor, seen as the operand of a stride-1 convolution over one line of pixels.
//
// Along each axis, element `u * step + origin + f * phase_step` is phase `f` of flat pixel `u`, and
// the phases become channels. Rows, planes and images then follow each other, `p.period(axis)`
// pixels each, with their padding in between, so that a filter tap is one shift of the whole line.
//
// A wide image may be cut into strips, which follow each other as images do. The source's lines
// then overlap those of the next strip, and the target's stop short.
//
// A phase is `mixed` if it shares units with the channel and the other mixed phases. Each value of
// the remaining, outer, phases has its own run of units. The host describes each `View`.
//
// Expects
//   p.batch, p.period                     the images, and the flat pixels of each axis
//   p.strips, p.strip                     of an image, and the flat pixels from one to the next
//   data, size, stride                    in each view: its tensor
//   channels, folded_channels             of a merged group, and with its mixed phases
//   phases, mixed, outer_phases,          how phases become channels
//   channels_fastest
//   step, origin, phase_step              as above
//   span, widens                          the zeros that each element stands for, and whether its
//                                         store writes one
//   strip_pixels                          unless 0, those of a line that exist
//   adjacent, vector                      the channels and the pixels of one access
//   line_threads, lines_adjoin            see `Spread`
#pragma once

#include "common/values.cuh"

struct Unfolded {
  Index channel;
  Index phase[3];
};

// Names folded channel `inner` of outer phase `outer`.
template <class View>
DEVICE Unfolded unfold(Index outer, Index inner) {
  Unfolded unfolded;
  if (View::channels_fastest) unfolded.channel = take_digit(inner, View::channels);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    unfolded.phase[axis] = take_digit(View::mixed(axis) ? inner : outer, View::phases(axis));
  }
  if (!View::channels_fastest) unfolded.channel = inner;
  return unfolded;
}

// A lane of a `wgmma` fragment holds positions 8 apart. These put neighbouring rows there.
DEVICE Index paired_position(Index row) { return (row & ~15) + (row & 1) * 8 + (row & 15) / 2; }
DEVICE Index paired_row(Index position) {
  return (position & ~15) + (position & 7) * 2 + (position & 8) / 8;
}

// One half of an element's place: that of its pixel, or that of its folded channel.
struct Spot {
  Index offset;
  Index at[3];
  bool exists;
  Index image;
};

template <class View, class Geometry>
DEVICE Spot pixel_spot(const Geometry& p, const View& view, Index group, Index flat) {
  Spot spot = {group * View::channels * view.stride(1), {}, true};
  Index at[3];
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) at[axis] = take_digit(flat, p.period(axis));
  if (View::strip_pixels > 0) spot.exists = at[2] < View::strip_pixels;
  at[2] += take_digit(flat, p.strips) * p.strip;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    spot.at[axis] = at[axis] * View::step(axis) + View::origin(axis);
    spot.offset += spot.at[axis] * view.stride(2 + axis);
    if (View::phases(axis) == 1) spot.exists &= within(spot.at[axis], view.size(axis));
  }
  spot.image = flat;
  spot.exists &= flat < p.batch;
  spot.offset += flat * view.stride(0);
  return spot;
}

template <class View>
DEVICE Spot channel_spot(const View& view, Index outer, Index inner) {
  const Unfolded unfolded = unfold<View>(outer, inner);
  // The shift lets the channels of a unit share one comparison, when units are whole.
  constexpr int SHIFT = View::folded_channels % UNIT_ELEMENTS != 0 ? 0
                        : sizeof(Element) == 2                     ? 3
                                                                   : 2;
  Spot spot = {
      unfolded.channel * view.stride(1), {}, inner >> SHIFT < View::folded_channels >> SHIFT};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    spot.at[axis] = unfolded.phase[axis] * View::phase_step(axis);
    spot.offset += spot.at[axis] * view.stride(2 + axis);
  }
  return spot;
}

template <class View>
DEVICE bool is_inside(const View& view, const Spot& pixel, const Spot& channel) {
  bool inside = pixel.exists & channel.exists;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (View::phases(axis) > 1)
      inside &= within(pixel.at[axis] + channel.at[axis], view.size(axis));
  }
  return inside;
}

// Spreads TEAM threads over a grid of lines by runs. `View::line_threads` of them lie along the
// lines, and are neighbours in a warp if the lines are neighbours in memory.
template <class View, int TEAM>
struct Spread {
  static constexpr int LINE_THREADS = View::line_threads, RUN_THREADS = TEAM / LINE_THREADS;
  u32 member;

  DEVICE int line(int step) const {
    const u32 first = View::lines_adjoin ? member % LINE_THREADS : member / RUN_THREADS;
    return (LINE_THREADS == 1 ? 0 : first) + step * LINE_THREADS;
  }

  DEVICE int run(int step) const {
    return (View::lines_adjoin ? member / LINE_THREADS : member % RUN_THREADS) + step * RUN_THREADS;
  }
};
