// One stage of a factor, from a tensor in any `Form` to swizzled lines of 128 bytes.
//
// Expects
//   p.image_pixels, p.image_padding       for images
#pragma once

#include "common/lined/windows.cuh"
#include "hopper_matmul/cluster.cuh"
#include "hopper_matmul/store_boxes.cuh"

// Loads the box whose first line is `line`, from element `first` of each line.
template <Form FORM, bool MULTICAST, class P>
DEVICE void load_lines(const P& p, const Delivery& to, const TensorMap& map, Index line,
                       Index first) {
  if constexpr (FORM == Form::matrix) {
    load_box<MULTICAST>(to, map, first, line);
  } else if constexpr (FORM == Form::filters) {
    const FilterLine own = find_filter_line(p, line);
    load_box<MULTICAST>(to, map, first + own.first, own.filter);
  } else if constexpr (FORM == Form::images) {
    const int pixel = take_digit(first, p.image_pixels);
    load_box<MULTICAST>(to, map, pixel, line, first);
  } else {
    int corner[3];
    u16 tap[3];
    const int channel = find_tap(p, first, tap), image = find_corner(p, line, corner);
    load_windows<MULTICAST, bool(P::is_volume)>(to, map, channel, image, corner, tap);
  }
}

// Loads BOXES boxes of `box_size` outer indices. The blocks that share the factor load them in
// turns, and differ in their `turn`. TMA is slow to fill lines that are out of bounds, so
// a box past the factor's `end` repeats its first. Its products are never stored.
template <Form FORM, int BOXES, bool TRANSPOSED, int SHARERS, class P>
DEVICE void load_factor(const P& p, Delivery to, const TensorMap& map, Index outer, Index end,
                        Index depth, int box_size, u32 turn) {
  // Images are padded to whole stages. There the other factor runs on into the next, and meets
  // zeros.
  if constexpr (FORM != Form::images && has_form(Form::images))
    depth -= depth / p.image_pixels * p.image_padding;
#pragma unroll
  for (int box = 0; box < BOXES; ++box, outer += box_size, to.target += box_size * LINE_BYTES) {
    if ((turn + box) % SHARERS != 0) continue;
    const Index own = outer < end ? outer : 0;
    load_lines<FORM, (SHARERS > 1)>(p, to, map, TRANSPOSED ? depth : own, TRANSPOSED ? own : depth);
  }
}
