// One stage of a factor, from a tensor in any `Form` to swizzled lines of 128 bytes.
//
// Expects
//   p.image_pixels, p.image_padding       for images and planes
#pragma once

#include "common/lined/windows.cuh"
#include "hopper_matmul/store_boxes.cuh"

// Loads the box whose first line is `line`, from element `first` of each line.
template <Form FORM, bool TO_PAIR, class P>
DEVICE void load_lines(const P& p, const Delivery& to, const TensorMap& map, Index line,
                       Index first) {
  if constexpr (FORM == Form::matrix) {
    load_box<TO_PAIR>(to, map, first, line);
  } else if constexpr (FORM == Form::filters) {
    const FilterLine own = find_filter_line(p, line);
    load_box<TO_PAIR>(to, map, first + own.first, own.filter);
  } else if constexpr (FORM == Form::images || FORM == Form::planes) {
    const int pixel = take_digit(first, p.image_pixels);
    load_box<TO_PAIR>(to, map, pixel, line, first);
  } else {
    int corner[3];
    u16 tap[3];
    const int channel = find_tap(p, first, tap), image = find_corner(p, line, corner);
    load_windows<TO_PAIR, bool(P::is_volume)>(to, map, channel, image, corner, tap);
  }
}

// Loads BOXES boxes of `box_size` outer indices. If the cluster shares the factor, each block loads
// every other box, counted from `first_box`. TMA is slow to fill lines that are out of bounds, so
// a box past the factor's `end` repeats its first. Its products are never stored.
template <Form FORM, int BOXES, bool TRANSPOSED, bool SHARED, class P>
DEVICE void load_factor(const P& p, Delivery to, const TensorMap& map, Index outer, Index end,
                        Index depth, int box_size, int first_box) {
  // Images are padded to whole stages. There the other factor runs on into the next, and meets
  // zeros.
  if constexpr (FORM != Form::images && has_form(Form::images))
    depth -= depth / p.image_pixels * p.image_padding;
#pragma unroll
  for (int box = 0; box < BOXES; ++box, outer += box_size, to.target += box_size * LINE_BYTES) {
    if (SHARED && (first_box + box) % 2 != blockIdx.x % 2) continue;
    const Index own = outer < end ? outer : 0;
    load_lines<FORM, SHARED>(p, to, map, TRANSPOSED ? depth : own, TRANSPOSED ? own : depth);
  }
}
