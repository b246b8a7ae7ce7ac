// A factor's part of a stage: OUTER rows or columns, by DEPTH_UNITS units of depth.
//
// It lies in lines as it does in memory: along the depth or, if TRANSPOSED, along the outer index.
// Every line of the factor is whole, aligned units.
//
// Expects
//   DEPTH_UNITS
#pragma once

#include "ampere_matmul/source.cuh"
#include "common/ampere/swizzle.cuh"
#include "ptx/memory.cuh"

constexpr int TILE_DEPTH = DEPTH_UNITS * UNIT_ELEMENTS;

// From `first` to just before `end`.
struct Range {
  Index first, end;
};

template <Form FORM, int OUTER, bool TRANSPOSED>
class FactorStage {
  static constexpr int UNITS = TRANSPOSED ? OUTER / UNIT_ELEMENTS : DEPTH_UNITS;
  static constexpr int LINES = TRANSPOSED ? TILE_DEPTH : OUTER;
  using Lines = Swizzled<UNITS, LINES>;
  static constexpr int LANES = Lines::LINE_UNITS, PASS_LINES = THREADS / LANES;

 public:
  static constexpr int BYTES = Lines::BYTES;
  // `ldmatrix` transposes 16-bit values only. So a lane loads two neighbours, and takes them for
  // its two rows of a slab, or for its column of both strips.
  static constexpr bool IS_PAIRED = TRANSPOSED && sizeof(Element) == 4;

  // Starts the copies. What lies past the end of either range becomes zero.
  static DEVICE void copy(const Params& p, u8* stage, const Element* data, Index pitch, Range outer,
                          Range depth) {
    const Range lines = TRANSPOSED ? depth : outer, elements = TRANSPOSED ? outer : depth;
    const int own_line = threadIdx.x / LANES, own_unit = threadIdx.x % LANES;
    const Index line = lines.first + own_line, element = elements.first + own_unit * UNIT_ELEMENTS;
    stage += Lines::offset(own_unit, own_line);
#pragma unroll
    for (int first = 0; first < LINES; first += PASS_LINES) {
#pragma unroll
      for (int unit = 0; unit < UNITS; unit += LANES) {
        if (first + PASS_LINES > LINES && first + own_line >= LINES) continue;
        if (unit + LANES > UNITS && unit + own_unit >= UNITS) continue;
        const int further = unit * UNIT_ELEMENTS;
        const bool has_line = first < lines.end - line, has_unit = further < elements.end - element;
        // Past the end there is no tap to look up.
        const Place place =
            place_of_unit<FORM>(p, pitch, FORM == Form::matrix || has_line ? line + first : 0,
                                FORM != Form::windows || has_unit ? element + further : 0);
        copy_async<sizeof(Unit)>(stage + Lines::offset(unit, first), data + place.offset,
                                 has_line & has_unit & place.exists);
      }
    }
  }

  // 16 of the outer index by two units of depth, as a slab of rows or a pair of strips of columns.
  template <bool IS_SLAB>
  static DEVICE Unit read(const u8* stage, u32 outer, int unit) {
    const u32 lane = threadIdx.x % 32;
    const auto outer_of = [](u32 matrix) { return (IS_SLAB ? matrix % 2 : matrix / 2) * 8; };
    const auto unit_of = [](u32 matrix) { return IS_SLAB ? matrix / 2 : matrix % 2; };
    Unit fragment;
    if constexpr (!TRANSPOSED) {
      const u32 own = Lines::offset(unit + unit_of(lane / 8), outer_of(lane / 8) + lane % 8);
      fragment = load_matrices(shared_address(stage) + own + outer * Lines::LINE_BYTES);
    } else if constexpr (sizeof(Element) == 2) {
      const u32 own =
          Lines::offset((outer + outer_of(lane / 8)) / 8, unit_of(lane / 8) * 8 + lane % 8);
      fragment =
          load_matrices_transposed(shared_address(stage) + own + unit * 8 * Lines::LINE_BYTES);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 at = outer + lane / 4 * 2;
        const u32 own = Lines::offset(at / 4, half * 4 + lane % 4) + at % 4 * 4;
        const auto pair = load<Vector<u32, 2>>(stage + own + unit * 4 * Lines::LINE_BYTES);
        fragment.at[IS_SLAB ? 2 * half : half] = pair.at[0];
        fragment.at[IS_SLAB ? 2 * half + 1 : half + 2] = pair.at[1];
      }
    }
    return to_factors(fragment);
  }
};
