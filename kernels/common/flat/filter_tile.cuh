// A block's share of a weight gradient over flat pixels:
//
//   partials[split][column / 8][row][column % 8] = sum over pixels of
//       source[row's channel, pixel + shift(row's tap)] * target[column, pixel]
//
// The source is the layer's input and the target its output's gradient. A *slab* is 16 rows. A warp
// reads it into registers, where every row can have its own shift.
//
// Expects
//   p.target, p.pixels, p.groups, p.pairs, p.partials
//   TILE_ROWS, WIDTH, p.row_tiles, p.column_tiles, p.split_pixels
//   PIXELS, SOURCE_UNITS                  of a stage
//   p.lead, p.tap_shift                   the shift of the first tap, and of each axis's next
//   p.packed_source, p.source_units,      from pack_pixels.cu, if that has run
//   p.source_pixels, p.packed_target,
//   p.target_units, p.target_pixels
#pragma once

#include "common/flat/filter_rows.cuh"
#include "common/flat/gather.cuh"

using Target = Params::Target;

// No instruction transposes 32-bit factors, so a TF32 target's units must lie along the pixels.
constexpr bool BY_PIXELS = sizeof(Element) == 4;
constexpr int STEP_PIXELS = 2 * UNIT_ELEMENTS;
constexpr int SOURCE_GROUPS = SOURCE_UNITS * Source::outer_phases;
constexpr int TARGET_UNITS = WIDTH / UNIT_ELEMENTS;
constexpr int TARGET_LINES = BY_PIXELS ? PIXELS / 4 : TARGET_UNITS;

// Where in the source's part of a stage a lane starts to read a slab.
struct Corner {
  int line, pixel, byte;
};

struct Tile {
  Index first_pair, first_unit, first_column, group, split, begin, end;

  DEVICE explicit Tile(const Params& p) {
    split = blockIdx.x;
    first_pair = take_digit(split, p.row_tiles) * (TILE_ROWS / UNIT_ELEMENTS);
    first_unit = first_pair / SLOTS;
    first_column = take_digit(split, p.column_tiles) * WIDTH;
    group = take_digit(split, p.groups);
    begin = split * p.split_pixels;
    end = smaller<Index>(begin + p.split_pixels, p.pixels);
  }

  DEVICE Group source_group(u32 i) const {
    return {Index(i % Source::outer_phases), first_unit + Index(i / Source::outer_phases)};
  }

  DEVICE Group target_group(int i) const { return {0, first_column / UNIT_ELEMENTS + i}; }

  DEVICE const Unit* packed_source(const Params& p, int i, Index pixel) const {
    const Group own = source_group(i);
    const Index line = (group * Source::outer_phases + own.outer) * p.source_units +
                       smaller<Index>(own.unit, p.source_units - 1);
    return p.packed_source + line * p.source_pixels + pixel;
  }

  DEVICE const Unit* packed_target(const Params& p, int line, Index pixel) const {
    const Unit* first = p.packed_target + group * p.target_units * p.target_pixels;
    return first + (BY_PIXELS ? (pixel / 4 + line) * p.target_units * 4 + first_column
                              : target_group(line).unit * p.target_pixels + pixel);
  }

  // With several BANDS, each line of the filter has its own run of a group's pixels.
  template <int BANDS>
  DEVICE Corner corner_of(const Params& p, int slab) const {
    const u32 lane = threadIdx.x % 32;
    const int pair = BY_PIXELS ? 4 * slab + lane / 8 : 2 * slab + lane / 8 % 2;
    Index unit = smaller<Index>(first_pair + pair, p.pairs - 1);
    Index pixel = p.lead + (BY_PIXELS ? lane % 4 : lane / 16 * 8 + lane % 8);
    Index outer = 0, radix = 1, band = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      Tap tap = {0, take_digit(unit, slots(axis))};
      if (!Source::mixed(axis)) {
        tap = tap_of(axis, tap.tap);
        outer += tap.phase * radix;
        radix *= Source::phases(axis);
      }
      if (BANDS > 1 && axis < 2) {
        band += tap.tap * (axis == 0 ? p.taps(1) : 1);
      } else {
        pixel += tap.tap * p.tap_shift(axis);
      }
    }
    const int line = ((unit - first_unit) * Source::outer_phases + outer) * BANDS + band;
    return {line, int(pixel), int(BY_PIXELS ? lane / 4 % 2 * 8 : 0)};
  }

  // Writes a warp's sums of one slab, for COLUMNS of the tile's columns from `column` on.
  template <int COLUMNS>
  DEVICE void store_slab(const Params& p, int slab, int column, const float* sums) const {
    constexpr Index ROWS = Params::row_tiles * TILE_ROWS;
    const Index row = first_pair * UNIT_ELEMENTS + slab * 16;
    if (row >= p.pairs * UNIT_ELEMENTS) return;
    const Index line = (split * p.groups + group) * p.column_tiles * WIDTH + first_column + column;
    float* partials = p.partials + line * ROWS + row * 8 + threadIdx.x % 32 * 2;
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      store(partials + (i / 2 * ROWS + i % 2 * 8) * 8,
            Vector<float, 2>{sums[2 * i], sums[2 * i + 1]});
    }
  }
};

// A slab's fragment for STEP_PIXELS pixels, from a lane's corner.
DEVICE Unit load_rows(const u8* corner) {
  if constexpr (BY_PIXELS) {
    const auto near = load<Vector<u32, 2>>(corner),
               far = load<Vector<u32, 2>>(corner + 4 * sizeof(Unit));
    return {near.at[0], near.at[1], far.at[0], far.at[1]};
  } else {
    return load_matrices_transposed(shared_address(corner));
  }
}
