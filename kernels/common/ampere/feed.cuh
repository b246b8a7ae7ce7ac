// Brings GROUPS units of folded channels, for PIXELS flat pixels, into a stage.
//
// Units that lie whole in their tensor are copied to swizzled lines, one for each pixel. Any others
// make planes `[group][pixel]`, PITCH units apart. A kernel calls `fetch` before its barrier,
// `copy` after it and `stash` after its products; each way of feeding uses those that it needs.
#pragma once

#include "common/ampere/swizzle.cuh"
#include "common/flat/gather.cuh"

// Starts to copy LINES runs of LENGTH units. Each warp takes a run at a time.
template <int LINES, int LENGTH, int PITCH, class LineOf>
DEVICE void copy_planes(bool is_wanted, u8* stage, LineOf line_of) {
  constexpr int WARPS = THREADS / 32;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int first = 0; first < LINES; first += WARPS) {
    const int line = first + threadIdx.x / 32;
    const bool has_line = is_wanted && (first + WARPS <= LINES || line < LINES);
    const Unit* source = line_of(line) + lane;
    Unit* target = reinterpret_cast<Unit*>(stage) + line * PITCH + lane;
#pragma unroll
    for (int i = 0; i < LENGTH; i += 32) {
      copy_unit_if(has_line && (i + 32 <= LENGTH || i + lane < LENGTH), target + i, source + i);
    }
  }
}

// With TRANSPOSES, for TF32 that is summed over the pixels, the planes are `[pixel / 4][channel]`.
template <Feeding HOW, class View, int GROUPS, int PIXELS, int PITCH, bool TRANSPOSES = false>
class Feed {
  using Lines = Swizzled<GROUPS, PIXELS>;
  static constexpr int PLANES = TRANSPOSES ? PIXELS / 4 : GROUPS;
  static constexpr bool IS_SWIZZLED = HOW == Feeding::copied;

 public:
  static constexpr int BYTES =
      IS_SWIZZLED ? Lines::BYTES : ceil_div(PLANES * PITCH, 8) * 8 * sizeof(Unit);
  // An offset grows by this for each pixel, in steps of 8 pixels.
  static constexpr int PIXEL_BYTES = IS_SWIZZLED ? Lines::LINE_BYTES : sizeof(Unit);

  static DEVICE u32 offset(u32 group, u32 pixel) {
    return IS_SWIZZLED ? Lines::offset(group, pixel) : (group * PITCH + pixel) * sizeof(Unit);
  }

  DEVICE Feed(const Params& p, const View& view, Index conv_group)
      : p_(p), view_(view), conv_group_(conv_group), gather_(threadIdx.x) {}

  template <class GroupOf>
  DEVICE void fetch(Index first_pixel, GroupOf group_of) {
    if constexpr (HOW == Feeding::gathered)
      gather_.fetch(p_, view_, conv_group_, first_pixel, group_of);
  }

  // `packed_of(i)` is where plane `i` starts in a packed copy.
  template <class GroupOf, class PackedOf>
  DEVICE void copy(bool is_wanted, u8* stage, Index first_pixel, GroupOf group_of,
                   PackedOf packed_of) const {
    if constexpr (HOW == Feeding::copied) {
      gather_.copy(p_, view_, conv_group_, first_pixel, group_of, is_wanted,
                   [&](int group, int pixel) { return stage + offset(group, pixel); });
    } else if constexpr (HOW == Feeding::packed) {
      copy_planes<PLANES, GROUPS * PIXELS / PLANES, PITCH>(is_wanted, stage, packed_of);
    }
  }

  DEVICE void stash(u8* stage) const {
    if constexpr (HOW == Feeding::gathered && TRANSPOSES) {
      gather_.stash_by_pixels(reinterpret_cast<Unit*>(stage), PITCH);
    } else if constexpr (HOW == Feeding::gathered) {
      gather_.stash(reinterpret_cast<Unit*>(stage), PITCH);
    }
  }

 private:
  const Params& p_;
  const View& view_;
  const Index conv_group_;
  Gather<View, GROUPS, PIXELS, THREADS> gather_;
};
