// The rows of a weight gradient's product, which are the filters' elements in the flat form.
//
// A pair is a unit of the source's folded channels with one slot, and has a row for each channel of
// the unit. A slot is an outer phase with a tap: along a mixed axis there is one for each tap, and
// along any other one for each element of the filter, so no slot is empty.
//
// Expects
//   p.source                              the input's view
//   p.filter, p.dilation, p.taps          of the filter, and of its flat form
//   p.reach_origin, p.reach_by_channel,   an element's distance from the filter's first, by the
//   p.reach_by_row, p.reach_by_tap        phases and the tap
#pragma once

#include "common/flat/view.cuh"

using Source = Params::Source;

DEVICE constexpr Index slots(int axis) {
  return Source::mixed(axis) ? Params::taps(axis) : Params::filter(axis);
}

constexpr int SLOTS = slots(0) * slots(1) * slots(2);

struct Tap {
  Index phase, tap;
};

// Where element `r` of the filter finds the source, along one axis.
DEVICE Tap tap_of(int axis, Index r) {
  Index reach = r * Params::dilation(axis) - Params::reach_origin(axis);
  if (Params::taps(axis) == 1) return {reach / Params::reach_by_channel(axis), 0};
  const Index rest = take_digit(reach, Params::reach_by_tap(axis));
  return {rest / Params::reach_by_channel(axis), reach};
}
