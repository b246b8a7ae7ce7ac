// Float32 factors for tensor cores, with none of their bits lost.
//
// A float32 is the sum of three bfloat16 values, its thirds. A warp reads 16 outer indices by
// STAGE_DEPTH depths of a `Product`'s factor straight into `wgmma`'s fragments, and cuts them
// there. A lane's four depths of an instruction are adjacent, which only reorders a sum.
//
// Expects
//   IS_CONV
//   LOADS_B                               whether consumers load `b`, and `a` is packed
//   DEPTH_RUN                             the depths that are evenly spaced
//   p.packed, p.slices, p.packed_tiles, p.stages
#pragma once

#include "common/implicit_gemm/gemm.cuh"
#if IS_CONV
#include "common/implicit_gemm/conv.cuh"
#else
#include "common/implicit_gemm/matmul.cuh"
#endif

constexpr int STEPS = 2, STEP_DEPTH = 16, STAGE_DEPTH = STEPS * STEP_DEPTH;
constexpr int THIRDS = 3;

// A stage of the packed factor is `[third][step][half of the step][line]` units.
constexpr int THIRD_UNITS = STEPS * 2, LINE_UNITS = THIRDS * THIRD_UNITS;

// The fragments of each third, the largest first.
using Thirds = Unit[THIRDS][STEPS];

// A warp's 16 lines of factor `b`, or else `a`. A gate's `b` has 8 lines of each weight.
template <bool IS_B>
class ThirdsLoader {
  using Run = Vector<float, 4>;
  static constexpr bool IN_UNITS = (IS_B ? B_ACCESS : A_ACCESS) == Access::units;
  // Where every depth takes divisions to place, each lane places one for the whole warp.
  static constexpr bool SHARES_DEPTHS = IS_CONV && IS_B && !IN_UNITS && DEPTH_RUN == 1;

 public:
  // The lines for each of the factor's outer indices.
  static constexpr int LINES = IS_B ? PRODUCTS : 1;

  // Lines past the factor's end repeat its last.
  DEVICE void place(const Params& p, const Product& product, Index first_line) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index outer = first_line / LINES + half / LINES * 8 + threadIdx.x % 32 / 4;
      outers_[half] = IS_B ? product.b_outer(smaller<Index>(outer, p.columns - 1), half % LINES)
                           : product.a_outer(smaller<Index>(outer, p.rows - 1));
    }
  }

  // The stage from depth `first` on, with zeros from `end` on.
  DEVICE void fetch(const Product& product, Index first, Index end) {
    const auto depth_of = [&](Index k) { return IS_B ? product.b_depth(k) : product.a_depth(k); };
    // The depths of a run of DEPTH_RUN are evenly spaced, so only its first is placed in full.
    const Depth zeroth = depth_of(0), next = depth_of(1);
    const Index step_offset = next.offset - zeroth.offset, step_at = next.at[2] - zeroth.at[2];
    const Depth placed = depth_of(first + threadIdx.x % 32);
    const u32 lane_depth = threadIdx.x % 4 * 4, lane_steps = lane_depth % DEPTH_RUN;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += IN_UNITS ? 4 : 1) {
      const int own_depth = i / 4 * STEP_DEPTH + i % 4, own_steps = own_depth % DEPTH_RUN;
      const Index run = first + Index(lane_depth - lane_steps) + (own_depth - own_steps);
      Depth depth = depth_of(run);
      if constexpr (SHARES_DEPTHS) {
        depth.offset = __shfl_sync(~0u, placed.offset, run - first);
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
          if (product.can_leave(axis))
            depth.at[axis] = __shfl_sync(~0u, placed.at[axis], run - first);
        }
      }
      depth.offset += Index(lane_steps) * step_offset;
      depth.at[2] += Index(lane_steps + own_steps) * step_at;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Outer& outer = outers_[half];
        const bool real = (run < end) & depth.exists &
                          (IS_B ? product.b_inside(outer, depth) : product.a_inside(outer, depth));
        const float* address = outer.data + depth.offset + own_steps * step_offset;
        if constexpr (IN_UNITS) {
          runs_[i / 4][half] = real ? load<Run>(address) : Run{};
        } else {
          runs_[i / 4][half].at[i % 4] = real ? *address : 0.0f;
        }
      }
    }
  }

  // Truncation gives every third its value's sign, so no product overflows the wrong way. An
  // infinity goes to the last third, which meets only the other factor's first, never a spare zero.
  DEVICE void cut(Thirds& thirds) const {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const float* pair = runs_[i / 4][i % 2].at + i % 4 / 2 * 2;
      float low = pair[0], high = pair[1];
#pragma unroll
      for (int third = 0; third < THIRDS; ++third) {
        const u32 taken =
            third < THIRDS - 1 ? truncate_pair(low, high) : narrow_pair<bf16>(low, high);
        thirds[third][i / 4].at[i % 4] = taken;
        low -= __uint_as_float(taken << 16);
        high -= __uint_as_float(taken & 0xffff0000);
      }
    }
  }

 private:
  Outer outers_[2];
  Run runs_[STEPS][2];
};
