// The matrix [window, (tap, channel)] of a channels-last tensor.
//
// Expects
//   INPUT_FORM, WEIGHT_FORM
//   p.is_volume, p.channels, p.outputs,   for windows
//   p.filter, p.stride, p.dilation,
//   p.first_corner
//   p.tap_pitch                           for filters
#pragma once

#include "common/lined/phases.cuh"

DEVICE constexpr bool has_form(Form form) { return INPUT_FORM == form || WEIGHT_FORM == form; }

// Finds a window's first pixel, which may lie in the padding. Returns its image.
template <class P>
DEVICE Index find_corner(const P& p, Index window, int (&corner)[3]) {
#pragma unroll
  for (int axis = 2; axis >= 0; --axis)
    corner[axis] = take_digit(window, p.outputs(axis)) * p.stride(axis) + p.first_corner(axis);
  return window;
}

// Finds the pixel of a window that holds its `element`. Returns that one's channel.
template <class P, class Offset>
DEVICE int find_tap(const P& p, Index element, Offset (&tap)[3]) {
  const int channel = take_digit(element, p.channels);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    if constexpr (has_form(Form::filters)) {
      tap[axis] = axis > 0 || P::is_volume ? ListedTap{p.listed_taps[element]}.offset(axis) : 0;
    } else {
      tap[axis] = take_digit(element, p.filter(axis)) * p.dilation(axis);
    }
  }
  return channel;
}

// A line of a data gradient's weights: the channels of one tap of one filter.
struct FilterLine {
  Index filter, first;
};

template <class P>
DEVICE FilterLine find_filter_line(const P& p, Index line) {
  const Index filter = take_digit(line, p.channels);
  return {filter, ListedTap{p.listed_taps[line]}.element() * p.tap_pitch};
}
