// Where the units of a factor's lines lie in memory, in each `Form` that `cp.async` can read.
//
// A place is the sum of what follows from its line and from its element. One of the two is the same
// in every stage, and the compiler keeps that part in registers.
//
// Expects
//   p.extent                              of the windows' tensor, along each axis
#pragma once

#include "common/lined/windows.cuh"

// `pitch` is the elements between a matrix's lines, or between pixels. Windows are in the padding
// where they do not exist.
template <Form FORM, class P>
DEVICE Place place_of_unit(const P& p, Index pitch, Index line, Index element) {
  if constexpr (FORM == Form::matrix) {
    return {line * pitch + element, true};
  } else if constexpr (FORM == Form::filters) {
    const FilterLine own = find_filter_line(p, line);
    return {own.filter * pitch + own.first + element, true};
  } else {
    int corner[3], tap[3];
    const int channel = find_tap(p, element, tap);
    Index first = find_corner(p, line, corner), further = 0;
    bool is_inside = true;
#pragma unroll
    for (int axis = P::is_volume ? 0 : 1; axis < 3; ++axis) {
      first = first * p.extent(axis) + corner[axis];
      further = further * p.extent(axis) + tap[axis];
      is_inside &= within(corner[axis] + tap[axis], p.extent(axis));
    }
    return {first * pitch + (further * pitch + channel), is_inside};
  }
}
