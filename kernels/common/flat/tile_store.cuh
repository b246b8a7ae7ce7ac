// The jobs of a forward pass or a data gradient over flat pixels, and the epilogue of each.
//
//   target[row, pixel] = sum over (channel, tap) of
//                        weights[row, channel, tap] * source[channel, pixel + shift(tap)]
//
// Expects
//   p.source, p.target                    the two views
//   p.packed_weights                      from pack_weights.cu
//   p.packed_source, p.packed_units,      from pack_pixels.cu, if that has run
//   p.packed_pixels
//   UNITS, STAGE_PIXELS                   a stage of the source
//   KEEPS_PLACES                          whether its loads keep their addresses in registers
//   p.lead, p.tap_shift                   the shift of the first tap, and of each axis's next
//   SHARING, ROW_BLOCKS, WIDTH            a consumer's share of a tile: blocks of 64 rows, by
//                                         pixels
//   p.slices, p.groups, p.row_tiles, p.pixel_tiles, p.image_period
//   CHUNKS, p.split_chunks                the stages of a sum, and of one split
//   STAGE_TAPS, p.taps                    of a stage of weights, and along each axis
//   MASKED, p.tap_mask                    whether some taps have no weights, and which have
//   FINISHES_RUNS                         whether the epilogue comes after shared memory
#pragma once

#include "common/flat/gather.cuh"
#include "common/flat/plane_store.cuh"
#include "common/flat/scatter.cuh"

using Source = Params::Source;
using Target = Params::Target;
// What passes through shared memory on its way out.
using Stored = Choose<SPLIT || (FINISHES_RUNS && !Epilogue::ROUNDS_FIRST), float, Element>;

constexpr int TILE_ROWS = (SHARING == Sharing::rows ? 2 : 1) * ROW_BLOCKS * 64;
constexpr int TILE_PIXELS = (SHARING == Sharing::pixels ? 2 : 1) * (WIDTH - OVERLAP);
constexpr int TAP_GROUPS = Params::taps(0) * Params::taps(1) * Params::taps(2) / STAGE_TAPS;

using Sums = float[ROW_BLOCKS][WIDTH / 2];

// A chunk is UNITS units of one outer phase of the source.
DEVICE Group group_of(int chunk, int unit) {
  return {Index(u32(chunk) % Source::outer_phases),
          Index(u32(chunk) / Source::outer_phases * UNITS + unit)};
}

DEVICE Index shift_of(const Params& p, Index tap) {
  Index shift = 0;
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) shift += take_digit(tap, p.taps(axis)) * p.tap_shift(axis);
  return shift;
}

// Whether a stage's taps make a box of the filter, so that every stage has the same shifts from its
// first tap's.
DEVICE constexpr bool stages_are_boxes(int axis = 2, Index taps = STAGE_TAPS) {
  return Params::taps(axis) % taps == 0 ||
         (taps % Params::taps(axis) == 0 && stages_are_boxes(axis - 1, taps / Params::taps(axis)));
}

// Of tap `tap` of the stage of weights `group`.
DEVICE int stage_shift(const Params& p, int group, int tap) {
  constexpr bool IS_BOX = stages_are_boxes();
  const int first = group * STAGE_TAPS;
  return p.lead + (IS_BOX ? shift_of(p, first) + shift_of(p, tap) : shift_of(p, first + tap));
}

struct Job {
  Index slice;  // Names the rows' weights.
  Index group, phase, first_row, first_pixel, split, image;
  int first_chunk, end_chunk;

  DEVICE Job(const Params& p, Index index) {
    slice = group = take_digit(index, p.slices);
    first_row = take_digit(group, p.row_tiles) * TILE_ROWS;
    phase = take_digit(group, Target::outer_phases);
    // For steps that tell images apart, each image starts a tile.
    constexpr bool HAS_MORE = SPLIT || Epilogue::BY_IMAGE;
    first_pixel = (HAS_MORE ? take_digit(index, p.pixel_tiles) : index) * TILE_PIXELS;
    split = SPLIT ? index : 0;
    image = Epilogue::BY_IMAGE ? index : 0;
    first_pixel += image * p.image_period;
    first_chunk = split * p.split_chunks;
    end_chunk = SPLIT ? smaller<int>(first_chunk + p.split_chunks, CHUNKS) : CHUNKS;
  }

  // Under a stride, some taps join no element of the two phases. A bit is set for each of the rest.
  DEVICE u32 taps_of(int chunk) const {
    return MASKED ? Params::tap_mask(phase * Source::outer_phases + chunk % Source::outer_phases)
                  : 1;
  }

  DEVICE const Unit* packed_weights(const Params& p, int chunk, int group) const {
    const Index stage = (slice * CHUNKS + chunk) * TAP_GROUPS + group;
    return p.packed_weights + stage * (STAGE_TAPS * UNITS * TILE_ROWS);
  }

  DEVICE const Unit* packed_source(const Params& p, int chunk) const {
    const Group first = group_of(chunk, 0);
    const Index line = (group * Source::outer_phases + first.outer) * p.packed_units + first.unit;
    return p.packed_source + line * p.packed_pixels + first_pixel;
  }

  template <class Visit>
  DEVICE void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
      if (taps_of(chunk) != 0) visit(chunk);
    }
  }

  template <class Visit>
  DEVICE void for_each_tap_group(int chunk, Visit visit) const {
    const u32 taps = taps_of(chunk);
    // Unrolling this doubles the time to compile, and gains 0.4% in the mean.
#pragma unroll 1
    for (int group = 0; group < TAP_GROUPS; ++group) {
      if (!MASKED || taps >> group & 1) visit(group);
    }
  }
};

// A consumer's part of each tile, after its mainloop.
template <bool BY_RUNS, bool BY_PLANES = (OVERLAP > 0)>
class TileStore {
  using Out = Scatter<Target, Stored>;

 public:
  const int row, pixel;

  DEVICE TileStore(const Params& p, u8* staging, int consumer)
      : row(SHARING == Sharing::rows ? consumer * ROW_BLOCKS * 64 : 0),
        pixel(SHARING == Sharing::pixels ? consumer * (WIDTH - OVERLAP) : 0),
        p_(p),
        staging_(staging),
        out_(staging, consumer) {}

  // Before the mainloop, so that the waits hide behind its first loads.
  DEVICE void begin(const Job& job) {
    if constexpr (BY_RUNS) {
      if (Epilogue::BY_IMAGE && job.image != image_) write_sums_before(job.image), placed_ = -1;
      const Index first_channel = job.group * TILE_ROWS * p_.row_tiles + job.first_row;
      for_each_block(job, [&](int block, const auto& rows) {
        if (Epilogue::LOADS == 1) {
          out_.template prefetch<WIDTH>(p_, p_.target, rows, job.first_pixel + pixel);
        }
        if (first_channel == placed_) return;
        channels_[block].load_terms(p_, job.image, [&](int i) { return channel_of(rows, i); });
      });
      placed_ = first_channel;
    }
  }

  DEVICE void finish(const Job& job, const Sums& sums) {
    for_each_block(job, [&](int block, const auto& rows) {
      const Index first_pixel = job.first_pixel + pixel;
      constexpr int HALVES = 2 * WARP_SLABS;
      const int first = WARP_SLABS == 1 ? threadIdx.x % WARPGROUP / 32 * 16 : 0;
      float biases[HALVES];
      Epilogue::Terms terms[HALVES];
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const int position = first + half * 8 + threadIdx.x % 32 / 4;
        const Index channel = channel_of(rows, PAIRS_ROWS ? paired_row(position) : position);
        biases[half] = SPLIT ? 0 : bias_of(p_, 0, channel);
        if (!SPLIT && !BY_RUNS) terms[half] = Epilogue::terms_of(p_, channel);
      }
      const auto biased = [&](int i) {
        return HAS_BIAS && !SPLIT ? sums[block][i] + biases[i / 2 % HALVES] : sums[block][i];
      };
      const auto finished = [&](int i) {
        const auto value_of = [&](int, int) { return biased(i); };
        const auto terms_of = [&](int) { return terms[i / 2 % HALVES]; };
        return SPLIT ? biased(i) : Epilogue::evaluate<1>(p_, {}, value_of, terms_of).at[0][0];
      };
      if constexpr (BY_RUNS) {
        out_.template finish<WIDTH>(p_, p_.target, rows, first_pixel,
                                    (job.image + 1) * p_.image_period, channels_[block], biased);
      } else if constexpr (BY_PLANES) {
        PlaneStore<Target, WIDTH>(p_, p_.target, staging_, rows.group, rows.first_row)
            .put(first_pixel, finished);
      } else {
        void* tensor = SPLIT ? (void*)(p_.partials + job.split * p_.elements) : p_.result;
        out_.template put<WIDTH>(p_, p_.target, (Stored*)tensor, rows, first_pixel, finished);
      }
    });
  }

  // Every image gets each warp's parts, one for each mixed phase, if only of zeros. With sums, a
  // block's tiles have the same rows, and go through the images in order.
  DEVICE void write_sums_before(Index end) {
    constexpr int WARPS = SHARING == Sharing::rows || THREADS == WARPGROUP ? 4 : 8;
    constexpr Index PHASES = Target::folded_channels / Target::channels;
    const Index warp = blockIdx.x / (p_.groups * p_.row_tiles) * WARPS + threadIdx.x / 32 % WARPS;
#pragma unroll 1
    for (; image_ < end; ++image_) {
      for_each_block(Job(p_, blockIdx.x), [&](int block, const auto& rows) {
        channels_[block].write_sums(p_, image_, [&](int i) {
          const Index own = rows.first_row + i;
          const Index phase = Target::channels_fastest ? own / Target::channels : own % PHASES;
          return SumsPart{warp * PHASES + phase, channel_of(rows, i),
                          own < Target::folded_channels};
        });
      });
    }
  }

 private:
  template <class Visit>
  DEVICE void for_each_block(const Job& job, Visit visit) const {
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) {
      const Index first_row = (p_.row_tiles == 1 ? 0 : job.first_row) + row + block * 64;
      if (first_row >= Target::folded_channels) break;
      visit(block, typename Out::Rows{job.group, job.phase, first_row});
    }
  }

  // Rows past the last repeat it.
  static DEVICE Index channel_of(const typename Out::Rows& rows, int i) {
    const Index own = smaller<Index>(rows.first_row + i, Target::folded_channels - 1);
    return rows.group * Target::channels + unfold<Target>(0, own).channel;
  }

  const Params& p_;
  u8* const staging_;
  const Out out_;
  WarpChannels channels_[ROW_BLOCKS];
  Index image_ = 0;
  Index placed_ = -1;  // Names the rows whose terms are held.
};
