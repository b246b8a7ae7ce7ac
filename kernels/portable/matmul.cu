// x[rows, depth] * weight[columns, depth]^T -> result[rows, columns], with factors of any strides.
#include "portable/tiled_product.cuh"

struct Matmul {
  const Params& p;

  DEVICE Matmul(const Params& p, Index) : p(p) {}

  DEVICE Outer a_outer(Index row) const { return {p.input + row * p.input_outer_stride}; }
  DEVICE Depth a_depth(Index k) const { return {k * p.input_depth_stride, {}, true}; }

  // The two weights of a gate step alike along the depth: the host repacks one that does not.
  DEVICE Outer b_outer(Index column, int product) const {
    if (product == 0) return {p.weight + column * p.weight_outer_stride};
    return {p.up_weight + column * p.up_weight_outer_stride};
  }
  DEVICE Depth b_depth(Index k) const { return {k * p.weight_depth_stride, {}, true}; }
  DEVICE bool b_inside(const Outer&, const Depth&) const { return true; }

  DEVICE Index c_row(Index row) const { return row * p.columns; }
  DEVICE Place c_column(Index column) const { return {column, true}; }
  DEVICE Index channel(Index, Index column) const { return column; }
};

// A second block hides the first one's barriers and stores, where the registers only just allow it.
constexpr bool IN_UNITS = A_ACCESS == Access::units && B_ACCESS == Access::units;
constexpr int RESIDENT_BLOCKS =
    EXACT && IN_UNITS && sizeof(Sum) == 4 && sizeof(Index) == 4 && ROW_BLOCKS * COLUMN_BLOCKS <= 16
        ? 2
        : 1;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  run_tiled_product<Matmul>(p);
}
