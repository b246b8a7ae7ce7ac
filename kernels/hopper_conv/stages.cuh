// The stages of the source and of the weights: how they lie, and how the copy engine fills them.
//
//                    as units, unswizzled             if mapped: as swizzled lines, by TMA
//   source           [unit][pixel]                    [pixel][unit], in whole rows of pixels
//   weights          [tap][unit][row]                 [tap][row][unit]
//     of a dgrad                                      [64 rows][tap, backwards][depth][row]
//
// Either way a tap reads its stage in place, through a descriptor that starts some pixels later.
// Units are gathered, or were packed by an earlier launch. A mapped tensor is channels-last, and
// is read where it lies.
//
// Expects
//   MAPS_SOURCE, MAPS_WEIGHTS, IS_INPUT_GRAD, p.maps
//   SOURCE_BYTES, SOURCE_PITCH            of a stage, and the units between its lines of units
#pragma once

#include "common/flat/tile_store.cuh"
#include "common/hopper/pipeline.cuh"
#include "ptx/tma.cuh"

constexpr int SOURCE_MAP = 0, WEIGHT_MAP = MAPS_SOURCE ? 1 : 0;
constexpr int LINE_BYTES = UNITS * sizeof(Unit);
constexpr int WEIGHT_BYTES = STAGE_TAPS * TILE_ROWS * LINE_BYTES;
constexpr bool WEIGHTS_TRANSPOSED = MAPS_WEIGHTS && IS_INPUT_GRAD;
// Of 64 rows of transposed weights.
constexpr int BLOCK_UNITS = STAGE_TAPS * UNITS * 64;

template <class P>
DEVICE void prefetch_maps(const P& p) {
  if constexpr (MAPS_SOURCE) prefetch_tensor_map(p.maps[SOURCE_MAP]);
  if constexpr (MAPS_WEIGHTS) prefetch_tensor_map(p.maps[WEIGHT_MAP]);
}

// By one thread.
template <class P>
DEVICE void load_weight_stage(const P& p, const Job& job, int chunk, int taps, u32 stage,
                              u32 barrier) {
  barrier_arrive_expecting(barrier, WEIGHT_BYTES);
  if constexpr (MAPS_WEIGHTS) {
    constexpr int TAPS = TAP_GROUPS * STAGE_TAPS;
    const Group first = group_of(chunk, 0);
    const int tap = first.outer * TAPS + taps * STAGE_TAPS, depth = first.unit * UNIT_ELEMENTS;
    if constexpr (IS_INPUT_GRAD) {
#pragma unroll
      for (int block = 0; block < TILE_ROWS / 64; ++block) {
        load_box<false>({u32(stage + block * BLOCK_UNITS * sizeof(Unit)), barrier, false},
                        p.maps[WEIGHT_MAP], job.first_row + block * 64, depth,
                        Source::outer_phases * TAPS - STAGE_TAPS - tap);
      }
    } else {
      load_box<false>({stage, barrier, false}, p.maps[WEIGHT_MAP], depth, job.first_row, tap);
    }
  } else {
    load_bulk(stage, job.packed_weights(p, chunk, taps), WEIGHT_BYTES, barrier);
  }
}

// The pixels that a stage holds before the job's first.
DEVICE int skipped_pixels(const Params& p, const Job& job) {
  Index row = job.first_pixel;
  return MAPS_SOURCE ? take_digit(row, p.period(2)) : 0;
}

// By one warp if it is mapped, and otherwise by one thread. TMA fills the padding with zeros.
template <class P>
DEVICE void load_source_stage(const P& p, const Job& job, int chunk, u32 stage, u32 barrier) {
  const int lane = threadIdx.x % 32;
  if constexpr (MAPS_SOURCE) {
    const int period = p.period(2), skipped = skipped_pixels(p, job);
    const int rows = ceil_div(skipped + STAGE_PIXELS, period);
    if (lane == 0) barrier_arrive_expecting(barrier, rows * period * LINE_BYTES);
    __syncwarp();
    const Group first = group_of(chunk, 0);
    const Spot phase = channel_spot(p.source, first.outer, 0);
    const int channel = job.group * Source::channels + first.unit * UNIT_ELEMENTS;
    for (int row = lane; row < rows; row += 32) {
      const Spot pixel = pixel_spot(p, p.source, 0, job.first_pixel - skipped + row * period);
      const int corner[] = {int(pixel.at[0] + phase.at[0]), int(pixel.at[1] + phase.at[1]),
                            int(pixel.at[2] + phase.at[2])};
      load_patch({stage + row * period * LINE_BYTES, barrier, false}, p.maps[SOURCE_MAP], channel,
                 pixel.image, corner);
    }
  } else {
    const Unit* pixels = job.packed_source(p, chunk);
    barrier_arrive_expecting(barrier, UNITS * STAGE_PIXELS * sizeof(Unit));
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      load_bulk(stage + unit * SOURCE_PITCH * sizeof(Unit), pixels + unit * p.packed_pixels,
                STAGE_PIXELS * sizeof(Unit), barrier);
    }
  }
}

// A consumer's factors, from its first `row` and `pixel` of two stages.
class Factors {
 public:
  DEVICE Factors(u32 weights, int row, u32 source, int pixel) {
    const auto lines = [](u32 stage, int first) {
      return Descriptor::of(stage + first * LINE_BYTES, 0, 8 * LINE_BYTES, LINE_BYTES);
    };
    const auto units = [](u32 stage, int first, int pitch) {
      return Descriptor::of(stage + first * sizeof(Unit), pitch * sizeof(Unit), 128);
    };
    source_ = MAPS_SOURCE ? lines(source, pixel) : units(source, pixel, SOURCE_PITCH);
    weights_ = MAPS_WEIGHTS ? lines(weights, row) : units(weights, row, TILE_ROWS);
    if (WEIGHTS_TRANSPOSED)
      weights_ = Descriptor::of(weights + row / 64 * BLOCK_UNITS * sizeof(Unit), 0, 1024, 128);
  }

  DEVICE u64 weights(int tap, int unit, int block) const {
    if (WEIGHTS_TRANSPOSED)
      return weights_.at(block * BLOCK_UNITS + ((STAGE_TAPS - 1 - tap) * UNITS + unit) * 64);
    if (MAPS_WEIGHTS) return weights_.at((tap * TILE_ROWS + block * 64) * UNITS + unit);
    return weights_.at((tap * UNITS + unit) * TILE_ROWS + block * 64);
  }

  DEVICE u64 source(int shift, int unit) const {
    return source_.at(MAPS_SOURCE ? shift * UNITS + unit : unit * SOURCE_PITCH + shift);
  }

 private:
  Descriptor weights_, source_;
};
