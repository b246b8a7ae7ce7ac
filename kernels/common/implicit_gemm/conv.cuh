// The three passes of a convolution as products over its windows, which are never stored.
//
//   pass        rows      columns           depth                   slices
//   Forward     K         B O P Q           C T R S                 groups
//   WeightGrad  K         C T R S           B O P Q                 groups
//   InputGrad   C         a phase's pixels  K by that phase's taps  groups by phases
//   FoldedGrad  C phases  a phase's pixels  K by a phase's taps     groups
//   PatchGrad   C T R S   B O P Q           K                       groups
//
// A phase is the input pixels with one remainder modulo the stride, which the same taps reach.
// `FoldedGrad` is for so few channels that a tile needs all their phases to fill its rows.
// `PatchGrad` is the data gradient of windows that tile the input, so no two overlap.
//
// Expects
//   FORM_OF_PRODUCT                       one of the five
//   p.input, p.weight, p.output, p.input_stride, p.weight_stride, p.output_stride
//   p.in_channels, p.out_channels         of one group
//   p.input_size, p.output_size, p.filter, p.stride, p.padding, p.dilation
//   p.pixels, p.taps, p.tap_channels      the digits of the index over pixels, and of that over
//                                         taps
//   p.channel_run                         the channels that vary faster than the taps
//   p.phases, p.tap_step, p.output_step   of the data gradient
#pragma once

#include "common/implicit_gemm/gemm.cuh"

struct Pixel {
  Index image;
  Index at[3];
};

struct Tap {
  Index channel;
  Index at[3];
};

DEVICE Pixel pixel_of(const Params& p, Index index) {
  Pixel pixel;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) pixel.at[axis] = take_digit(index, p.pixels(axis));
  pixel.image = index;
  return pixel;
}

// A run of channels varies fastest, then the tap, and then the run.
DEVICE Tap tap_of(const Params& p, Index index) {
  Tap tap;
  tap.channel = take_digit(index, p.channel_run);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) tap.at[axis] = take_digit(index, p.taps(axis));
  if (p.channel_run < p.tap_channels) tap.channel += index * p.channel_run;
  return tap;
}

// The offset of `[outer, channel, at...]` in the tensor whose strides are `strides(0..5)`.
#define OFFSET(strides, outer, channel, at)                                     \
  ((outer) * p.strides(0) + (channel) * p.strides(1) + (at)[0] * p.strides(2) + \
   (at)[1] * p.strides(3) + (at)[2] * p.strides(4))

// What the passes over windows of the input share.
struct InputWindows : ProductDefaults {
  const Params& p;
  const Index group;

  DEVICE Index out_channel(Index k) const { return group * p.out_channels + k; }

  DEVICE Depth window(Index index) const {
    const Pixel pixel = pixel_of(p, index);
    Depth corner = {0, {}, true};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      corner.at[axis] = pixel.at[axis] * p.stride(axis) - p.padding(axis);
    }
    corner.offset = OFFSET(input_stride, pixel.image, group * p.in_channels, corner.at);
    return corner;
  }

  DEVICE Depth window_tap(Index index) const {
    const Tap tap = tap_of(p, index);
    Depth step = {0, {}, true};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) step.at[axis] = tap.at[axis] * p.dilation(axis);
    step.offset = OFFSET(input_stride, 0, tap.channel, step.at);
    return step;
  }

  DEVICE Outer in_input(const Depth& part) const {
    return {p.input + part.offset, {part.at[0], part.at[1], part.at[2]}};
  }

  static DEVICE constexpr bool can_leave(int axis) { return Params::padding(axis) > 0; }

  DEVICE bool b_inside(const Outer& outer, const Depth& depth) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (can_leave(axis)) inside &= within(outer.at[axis] + depth.at[axis], p.input_size(axis));
    }
    return inside;
  }

  DEVICE Index in_output(Index index) const {
    const Pixel pixel = pixel_of(p, index);
    return OFFSET(output_stride, pixel.image, 0, pixel.at);
  }

  DEVICE Index in_filter(Index index) const {
    const Tap tap = tap_of(p, index);
    return OFFSET(weight_stride, 0, tap.channel, tap.at);
  }

  DEVICE Index channel(Index row, Index) const { return out_channel(row); }
};

struct Forward : InputWindows {
  DEVICE Forward(const Params& p, Index group) : InputWindows{{}, p, group} {}

  DEVICE Outer a_outer(Index k) const { return {p.weight + out_channel(k) * p.weight_stride(0)}; }
  DEVICE Depth a_depth(Index tap) const { return {in_filter(tap), {}, true}; }
  DEVICE Outer b_outer(Index pixel, int) const { return in_input(window(pixel)); }
  DEVICE Depth b_depth(Index tap) const { return window_tap(tap); }
  DEVICE Index c_row(Index k) const { return out_channel(k) * p.output_stride(1); }
  DEVICE Place c_column(Index pixel) const { return {in_output(pixel), true}; }
};

struct WeightGrad : InputWindows {
  DEVICE WeightGrad(const Params& p, Index group) : InputWindows{{}, p, group} {}

  DEVICE Outer a_outer(Index k) const { return {p.output + out_channel(k) * p.output_stride(1)}; }
  DEVICE Depth a_depth(Index pixel) const { return {in_output(pixel), {}, true}; }
  DEVICE Outer b_outer(Index tap, int) const { return in_input(window_tap(tap)); }
  DEVICE Depth b_depth(Index pixel) const { return window(pixel); }
  DEVICE Index c_row(Index k) const { return out_channel(k) * p.weight_stride(0); }
  DEVICE Place c_column(Index tap) const { return {in_filter(tap), true}; }
};

struct PatchGrad : InputWindows {
  DEVICE PatchGrad(const Params& p, Index group) : InputWindows{{}, p, group} {}

  DEVICE Outer a_outer(Index tap) const { return {p.weight + in_filter(tap)}; }
  DEVICE Depth a_depth(Index k) const { return {out_channel(k) * p.weight_stride(0), {}, true}; }
  DEVICE Outer b_outer(Index pixel, int) const { return {p.output + in_output(pixel)}; }
  DEVICE Depth b_depth(Index k) const { return {out_channel(k) * p.output_stride(1), {}, true}; }
  DEVICE Index c_row(Index tap) const { return window_tap(tap).offset; }
  DEVICE Place c_column(Index pixel) const { return {window(pixel).offset, true}; }
  DEVICE Index channel(Index tap, Index) const {
    return group * p.in_channels + tap_of(p, tap).channel;
  }
};

// Along each axis, tap `j` of a phase is the filter's `first_tap + j * tap_step`, and for the
// phase's pixel `i` it reads output `i + first_output - j * output_step`.
struct InputGrad : ProductDefaults {
  // Some phases have fewer taps than the others.
  static constexpr Index GAP_DEPTH =
      Params::stride(0) * Params::stride(1) * Params::stride(2) > 1 ? Params::channel_run : 1;

  const Params& p;
  Index group;
  Index phase[3], first_tap[3], first_output[3];

  DEVICE InputGrad(const Params& p, Index slice) : p(p) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      phase[axis] = take_digit(slice, p.phases(axis));
      const Index padded = phase[axis] + p.padding(axis);
      Index tap = 0;
      while (tap < p.filter(axis) && (padded - tap * p.dilation(axis)) % p.stride(axis) != 0) ++tap;
      first_tap[axis] = tap;
      first_output[axis] = (padded - tap * p.dilation(axis)) / p.stride(axis);
    }
    group = slice;
  }

  DEVICE Outer a_outer(Index c) const {
    return {p.weight + group * p.out_channels * p.weight_stride(0) + c * p.weight_stride(1)};
  }

  DEVICE Depth a_depth(Index index) const {
    Tap tap = tap_of(p, index);
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      tap.at[axis] = first_tap[axis] + tap.at[axis] * p.tap_step(axis);
      if (p.stride(axis) > 1) exists &= tap.at[axis] < p.filter(axis);
    }
    return {OFFSET(weight_stride, tap.channel, 0, tap.at), {}, exists};
  }

  DEVICE Outer b_outer(Index index, int) const {
    Pixel pixel = pixel_of(p, index);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) pixel.at[axis] += first_output[axis];
    return {p.output + OFFSET(output_stride, pixel.image, group * p.out_channels, pixel.at),
            {pixel.at[0], pixel.at[1], pixel.at[2]}};
  }

  DEVICE Depth b_depth(Index index) const {
    const Tap tap = tap_of(p, index);
    Depth step = {0, {}, a_depth(index).exists};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) step.at[axis] = -tap.at[axis] * p.output_step(axis);
    step.offset = OFFSET(output_stride, 0, tap.channel, step.at);
    return step;
  }

  static DEVICE constexpr bool can_leave(int axis) {
    return Params::filter(axis) > 1 || Params::stride(axis) > 1;
  }

  DEVICE bool b_inside(const Outer& outer, const Depth& depth) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (!can_leave(axis)) continue;
      inside &= within(outer.at[axis] + depth.at[axis], p.output_size(axis));
    }
    return inside;
  }

  DEVICE Index c_row(Index c) const { return (group * p.in_channels + c) * p.input_stride(1); }

  DEVICE Place c_column(Index index) const {
    Pixel pixel = pixel_of(p, index);
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      pixel.at[axis] = pixel.at[axis] * p.stride(axis) + phase[axis];
      exists &= pixel.at[axis] < p.input_size(axis);
    }
    return {OFFSET(input_stride, pixel.image, 0, pixel.at), exists};
  }

  DEVICE Index channel(Index c, Index) const { return group * p.in_channels + c; }
};

// Along each axis, phase `f` of pixel `i` is input `i * stride + f - padding`. Its tap `j` is the
// filter's `f + j * stride`, and reads output `i - j`. There is no dilation.
struct FoldedGrad : ProductDefaults {
  const Params& p;
  const Index group;

  DEVICE FoldedGrad(const Params& p, Index group) : p(p), group(group) {}

  DEVICE Tap phase_of(Index row) const {
    Tap phase;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) phase.at[axis] = take_digit(row, p.stride(axis));
    phase.channel = row;
    return phase;
  }

  DEVICE Outer a_outer(Index row) const {
    const Tap phase = phase_of(row);
    return {p.weight + OFFSET(weight_stride, group * p.out_channels, phase.channel, phase.at),
            {phase.at[0], phase.at[1], phase.at[2]}};
  }

  DEVICE Depth a_depth(Index index) const {
    const Tap tap = tap_of(p, index);
    Depth step = {0, {}, true};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) step.at[axis] = tap.at[axis] * p.stride(axis);
    step.offset = OFFSET(weight_stride, tap.channel, 0, step.at);
    return step;
  }

  DEVICE bool a_inside(const Outer& outer, const Depth& depth) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) inside &= outer.at[axis] + depth.at[axis] < p.filter(axis);
    return inside;
  }

  DEVICE Outer b_outer(Index index, int) const {
    const Pixel pixel = pixel_of(p, index);
    return {p.output + OFFSET(output_stride, pixel.image, group * p.out_channels, pixel.at),
            {pixel.at[0], pixel.at[1], pixel.at[2]}};
  }

  DEVICE Depth b_depth(Index index) const {
    const Tap tap = tap_of(p, index);
    Depth step = {0, {-tap.at[0], -tap.at[1], -tap.at[2]}, true};
    step.offset = OFFSET(output_stride, 0, tap.channel, step.at);
    return step;
  }

  static DEVICE constexpr bool can_leave(int axis) {
    return InputGrad::can_leave(axis) || Params::padding(axis) > 0;
  }

  DEVICE bool b_inside(const Outer& outer, const Depth& depth) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (can_leave(axis)) inside &= within(outer.at[axis] + depth.at[axis], p.output_size(axis));
    }
    return inside;
  }

  DEVICE Pixel corner_of(Index column) const {
    Pixel pixel = pixel_of(p, column);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      pixel.at[axis] = pixel.at[axis] * p.stride(axis) - p.padding(axis);
    }
    return pixel;
  }

  DEVICE Index c_row(Index row) const {
    return OFFSET(input_stride, 0, channel(row, 0), phase_of(row).at);
  }

  DEVICE Place c_column(Index column) const {
    const Pixel corner = corner_of(column);
    return {OFFSET(input_stride, corner.image, 0, corner.at), true};
  }

  DEVICE bool c_inside(Index row, Index column) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      inside &= within(corner_of(column).at[axis] + phase_of(row).at[axis], p.input_size(axis));
    }
    return inside;
  }

  DEVICE Index channel(Index row, Index) const {
    return group * p.in_channels + phase_of(row).channel;
  }
};

using Product = FORM_OF_PRODUCT;
