// A data gradient as PHASES products, one for each phase of the stride.
//
// The input's pixels of one phase read the same windows of the output's gradient as those of any
// other, but through their own taps. `p.listed_taps` has every phase's in turn, and the depth runs
// through that list.
//
// Expects
//   PHASES, p.listed_taps
//   p.phases, p.image_size,               with several phases: along each axis, and where each
//   p.phase_depths                        one's depth starts
#pragma once

#include "common/values.cuh"

// Where a listed tap lies in the window, and in the filter.
struct ListedTap {
  u32 word;

  DEVICE u16 offset(int axis) const { return word >> 8 * axis & 255; }
  DEVICE Index element() const { return word >> 24; }
};

// The input's pixel that has `phase` of `window`, or -1 if that lies past the image's edge.
template <class P>
DEVICE Index pixel_of_phase(const P& p, Index window, Index phase) {
  if constexpr (PHASES == 1) {
    return window;
  } else {
    Index pixel = 0, pitch = 1;
    bool inside = true;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const Index at = take_digit(window, p.outputs(axis)) * P::phases(axis) +
                       take_digit(phase, P::phases(axis));
      inside &= at < p.image_size(axis);
      pixel += at * pitch;
      pitch *= p.image_size(axis);
    }
    return inside ? pixel + window * pitch : -1;
  }
}
