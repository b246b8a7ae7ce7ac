// x[rows, depth] * weight[columns, depth]^T as a `Product`, with factors of any strides.
//
// Expects
//   p.input, p.input_outer_stride, p.input_depth_stride, p.weight, p.weight_outer_stride,
//   p.weight_depth_stride, p.up_weight, p.up_weight_outer_stride, p.up_weight_depth_stride
#pragma once

#include "common/implicit_gemm/gemm.cuh"

struct Product : ProductDefaults {
  const Params& p;

  DEVICE Product(const Params& p, Index) : p(p) {}

  DEVICE Outer a_outer(Index row) const { return {p.input + row * p.input_outer_stride}; }
  DEVICE Depth a_depth(Index k) const { return {k * p.input_depth_stride, {}, true}; }

  // The two weights of a gate step alike along the depth: the host repacks one that does not.
  DEVICE Outer b_outer(Index column, int product) const {
    if (product == 0) return {p.weight + column * p.weight_outer_stride};
    return {p.up_weight + column * p.up_weight_outer_stride};
  }
  DEVICE Depth b_depth(Index k) const { return {k * p.weight_depth_stride, {}, true}; }
  static DEVICE constexpr bool can_leave(int) { return false; }
  DEVICE bool b_inside(const Outer&, const Depth&) const { return true; }

  DEVICE Index c_row(Index row) const { return row * p.columns; }
  DEVICE Place c_column(Index column) const { return {column, true}; }
  DEVICE Index channel(Index, Index column) const { return column; }
};
