// The epilogue of a warp's rows of a tile, where its steps load tensors or gather sums.
//
// A box of 16 rows by 64 columns passes through one slot of shared memory before the steps: at once
// if they start by rounding to 16 bits, and else 8 rows at a time. Each lane then has runs of 16
// bytes of the result, so every tensor moves in whole lines, and a lane meets only 8 channels of a
// box: see warp_channels.cuh. Loads start AHEAD runs before their use, and wait in a ring.
//
// Expects
//   AHEAD, LOADED_UNITS                   the ring's length, and a lane's units of it for each run
#pragma once

#include "common/fusion/warp_channels.cuh"
#include "hopper_matmul/store_boxes.cuh"

// A warp's first row, and its tile's first column and the end of its rows.
struct Corner {
  Index row, column, end, image;
  int phase;
};

template <int ROW_BLOCKS>
class RunStore {
  using Staged = Choose<Epilogue::ROUNDS_FIRST, Element, float>;
  static constexpr int BOXES = ceil_div(TILE_COLUMNS, 64), RUN = UNIT_ELEMENTS;
  static constexpr int LANE_RUNS = OWNED_CHANNELS / RUN, BOX_RUNS = 4 * LANE_RUNS;
  static constexpr int STAGED_ROWS = SLOT_BYTES / (64 * sizeof(Staged));
  static constexpr int STAGED_RUNS = BOX_RUNS * STAGED_ROWS / 16;
  using Sums = float[ROW_BLOCKS][PRODUCTS * TILE_COLUMNS / 2];

  static constexpr int RING_AT = PRODUCTS * SLOT_BYTES;
  static constexpr int RING_PITCH = 32 * LOADED_UNITS * sizeof(Unit);
  static constexpr int RUNS = BOXES * ROW_BLOCKS * BOX_RUNS;

 public:
  DEVICE RunStore(const Params& p, u8* slots) : p_(p), slots_(slots) {
    static_assert(
        STORING != Storing::runs || RING_AT + AHEAD * RING_PITCH <= STORE_SLOTS * SLOT_BYTES,
        "a box and the ring must fit the warp's slots");
  }

  // Before a tile's products, so that the wait hides behind its first loads.
  DEVICE void begin(const Corner& corner) {
#pragma unroll
    for (int run = 0; run < AHEAD; ++run) fetch(corner, run);
    constexpr int GRANULE = 64 / sizeof(Element), GRANULES = ceil_div(TILE_COLUMNS, GRANULE);
#pragma unroll
    for (int i = 0; i < ceil_div(ROW_BLOCKS * 16 * GRANULES, 32); ++i) {
      const int index = i * 32 + lane(), row = index / GRANULES;
      const Place place = place_of(corner, row / 16 * 64 + row % 16, index % GRANULES * GRANULE);
      if (Epilogue::LOADS == 1 && row < ROW_BLOCKS * 16 && place.exists)
        Epilogue::prefetch(p_, place.offset);
    }
    const bool is_new_image = Epilogue::BY_IMAGE && corner.image != image_;
    if (is_new_image) write_sums_before(corner.image);
    if (Epilogue::TERMS > 0 && (corner.column != column_ || is_new_image))
      place_terms(corner.column);
  }

  DEVICE void place_terms(Index column) {
    column_ = column;
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      channels_[box].load_terms(p_, image_, [&](int i) {
        return smaller<Index>(column_ + box * 64 + i, p_.columns - 1);
      });
    }
  }

  DEVICE void finish(Sums& sums, const Corner& corner) {
    if (HAS_BIAS || HAS_UP_BIAS) add_biases(sums, corner.column);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      Epilogue::Terms terms[OWNED_CHANNELS];
      WarpChannels::OwnTotals totals = {};
#pragma unroll
      for (int run = 0; run < ROW_BLOCKS * BOX_RUNS; ++run) {
        if (run % STAGED_RUNS == 0) stage(sums[run / BOX_RUNS], box, run % BOX_RUNS / STAGED_RUNS);
#pragma unroll
        for (int i = 0; run == 0 && i < OWNED_CHANNELS; ++i) {
          terms[i] = channels_[box].terms_at(owned_channel(i), i % 2);
        }
        finish_run(corner, box * ROW_BLOCKS * BOX_RUNS + run, terms, totals);
        fetch(corner, box * ROW_BLOCKS * BOX_RUNS + run + AHEAD);
      }
      channels_[box].add(totals);
    }
  }

  // Every image gets this warp's part, if only of zeros. With sums, a block's tiles have the same
  // columns, and go through the images in order.
  DEVICE void write_sums_before(Index end) {
    const Index cluster = Index(blockIdx.x / CLUSTER) / p_.band_tiles;
    const Index block = SHARES_WEIGHT ? 2 * cluster + blockIdx.x % 2 : cluster;
    const Index part = block * (THREADS - WARPGROUP) / 32 + threadIdx.x / 32;
#pragma unroll 1
    for (; image_ < end; ++image_) {
#pragma unroll
      for (int box = 0; box < BOXES; ++box) {
        channels_[box].write_sums(p_, image_, [&](int i) {
          const Index column = column_ + box * 64 + i;
          return SumsPart{part, column, box * 64 + i < TILE_COLUMNS && column < p_.columns};
        });
      }
    }
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }
  static DEVICE int row_of(int run) { return run / LANE_RUNS * 4 + lane() / 8; }
  static DEVICE int column_of(int run) { return owned_channel(run % LANE_RUNS * RUN); }

  DEVICE Place place_of(const Corner& corner, int row, int column) const {
    const Index pixel = pixel_of_phase(p_, corner.row + row, corner.phase);
    return {pixel * p_.columns + corner.column + column,
            corner.row + row < corner.end && (PHASES == 1 || pixel >= 0) &&
                (TILE_COLUMNS % 64 == 0 || column < TILE_COLUMNS) &&
                corner.column + column < p_.columns};
  }

  // Boxes go down the row blocks, and then across.
  DEVICE Place place_of(const Corner& corner, int run) const {
    const int box = run / BOX_RUNS, i = run % BOX_RUNS;
    return place_of(corner, box % ROW_BLOCKS * 64 + row_of(i),
                    box / ROW_BLOCKS * 64 + column_of(i));
  }

  DEVICE u8* room_of(int run) const {
    return slots_ + RING_AT + run % AHEAD * RING_PITCH + lane() * sizeof(Unit);
  }

  // Starts the loads of a run, if the tile has it.
  DEVICE void fetch(const Corner& corner, int run) const {
    if (Epilogue::LOADS == 0) return;
    if (run < RUNS) Epilogue::start_copy<RUN>(p_, place_of(corner, run), room_of(run));
    commit_copies();
  }

  // Each lane loads two of a box's biases. With a load for each of its columns, it would spill.
  DEVICE void add_biases(Sums& sums, Index first_column) const {
    float held[PRODUCTS * BOXES][2];
#pragma unroll
    for (int i = 0; i < PRODUCTS * BOXES * 2; ++i) {
      const Index column = first_column + i / 2 % BOXES * 64 + 2 * lane() + i % 2;
      held[i / 2][i % 2] = bias_of(p_, i / 2 / BOXES, smaller<Index>(column, p_.columns - 1));
    }
#pragma unroll
    for (int i = 0; i < PRODUCTS * TILE_COLUMNS / 4; ++i) {
      const int product = i / (TILE_COLUMNS / 4), eight = i % (TILE_COLUMNS / 4) / 2;
      const float bias =
          __shfl_sync(~0u, held[product * BOXES + eight / 8][i % 2], eight % 8 * 4 + lane() % 4);
#pragma unroll
      for (int n = 0; n < 2 * ROW_BLOCKS; ++n) sums[n / 2][i / 2 * 4 + n % 2 * 2 + i % 2] += bias;
    }
  }

  // The swizzle keeps both the fragments' stores and the runs' loads off each other's banks.
  DEVICE u8* staged(int product, int row, int column) const {
    const int byte = column * sizeof(Staged), line = byte / LINE_BYTES;
    const int swizzle = (row % 4 * 2 + row / 4 % 2) ^ line;
    return slots_ + product * SLOT_BYTES + (line * STAGED_ROWS + row) * LINE_BYTES +
           (byte % LINE_BYTES ^ swizzle * sizeof(Unit));
  }

  DEVICE void stage(const float (&sums)[PRODUCTS * TILE_COLUMNS / 2], int box, int half) const {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < PRODUCTS * 8; ++n) {
      const int product = n / 8, column = n % 8 * 8;
      if (box * 64 + column >= TILE_COLUMNS) continue;
      const float* four = sums + (product * TILE_COLUMNS + box * 64 + column) / 2;
      if constexpr (sizeof(Staged) == 2 && TILE_COLUMNS % 16 == 0) {
        if (n % 2 == 1) continue;
        Unit pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs.at[i] = narrow_pair<Staged>(four[2 * i], four[2 * i + 1]);
        store_matrices(shared_address(staged(product, lane() % 16, column + lane() / 16 * 8)),
                       pairs);
      } else {
#pragma unroll
        for (int i = 0; i < STAGED_ROWS / 8; ++i) {
          const float* two = four + 2 * (half + i);
          store(staged(product, lane() / 4 + 8 * i, column + lane() % 4 * 2),
                narrow<Staged>({two[0], two[1]}));
        }
      }
    }
    __syncwarp();
  }

  // A run of the box that is staged.
  DEVICE void finish_run(const Corner& corner, int run,
                         const Epilogue::Terms (&terms)[OWNED_CHANNELS],
                         WarpChannels::OwnTotals& totals) const {
    constexpr int PER_UNIT = sizeof(Unit) / sizeof(Staged), UNITS = RUN / PER_UNIT;
    const int i = run % BOX_RUNS;
    const Place place = place_of(corner, run);
    if (Epilogue::LOADS > 0) await_copies<AHEAD - 1>();
    const auto inputs = Epilogue::copied<RUN>(p_, room_of(run));
    RawRun<PER_UNIT> values[PRODUCTS][UNITS];
#pragma unroll
    for (int n = 0; n < PRODUCTS * UNITS; ++n) {
      const u8* unit =
          staged(n / UNITS, row_of(i % STAGED_RUNS), column_of(i) + n % UNITS * PER_UNIT);
      values[n / UNITS][n % UNITS].fetch(reinterpret_cast<const Staged*>(unit));
    }
    const int first = i % LANE_RUNS * RUN;
    const auto outputs = Epilogue::evaluate<true, RUN>(
        p_, inputs,
        [&](int n, int e) {
          return values[n % PRODUCTS][e / PER_UNIT].get((const Staged*)nullptr, e % PER_UNIT);
        },
        [&](int e) -> const auto& { return terms[first + e]; },
        [&](int e) -> auto& { return totals[first + e]; }, place.exists);
    Epilogue::write<RUN>(p_, place, outputs);
  }

  const Params& p_;
  u8* const slots_;
  Index column_, image_ = 0;
  WarpChannels channels_[BOXES];
};
