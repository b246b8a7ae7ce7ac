// A warpgroup's 64 folded channels by WIDTH flat pixels, from tensor cores' fragments to a tensor.
//
// A *slab* is 16 rows. After `wgmma` each warp has one slab of all the pixels. After `mma` it has
// all four slabs of every fourth 8 pixels. Either way, a lane's values go by fours through the
// slabs, and then along the pixels.
//
// They pass through shared memory, BATCH pixels at a time, as lines of `[pixel][adjacent channel]`,
// which is how they lie in the tensor. If PAIRS_ROWS, the weights were packed so that each lane
// holds two adjacent channels. Flat pixels that are padding are dropped.
//
// `put` stores values that are finished. `finish` applies the epilogue after shared memory, to runs
// that lie as the tensors which it loads do.
//
// Expects
//   WARP_SLABS, PAIRS_ROWS, STAGING_LINE_BYTES
//   MAY_STREAM, p.streams_result          whether L2 should drop the result first
#pragma once

#include "common/flat/view.cuh"
#include "common/fusion/warp_channels.cuh"
#include "ptx/barrier.cuh"

template <class View, class Stored>
class Scatter {
  using Threads = Spread<View, WARPGROUP>;
  static constexpr int VECTOR = View::vector, ADJACENT = View::adjacent;
  static constexpr int BATCH = 128 / sizeof(Stored), LINES = 64 / ADJACENT;
  static constexpr int PASSES = BATCH / VECTOR / Threads::RUN_THREADS;
  static constexpr int STEPS = LINES / Threads::LINE_THREADS;
  static constexpr int RUN = VECTOR * ADJACENT, RUN_BYTES = RUN * sizeof(Stored);
  static constexpr int STAGED_PIXELS = WARP_SLABS == 1 ? 16 : 32;
  using Bits = Choose<sizeof(Stored) == 2, u16, u32>;
  template <int BYTES>
  using Words = Choose<BYTES == 2, u16, Vector<u32, ceil_div(BYTES, 4)>>;
  using Run = Words<RUN_BYTES>;

  // The runs by which `finish` starts its loads ahead of their use.
  static constexpr int AHEAD = RUN * sizeof(Element) < 16 ? 8 : 4;

  struct Pending {
    Place place;
    Epilogue::Inputs<RUN> inputs;
  };

 public:
  static constexpr int STAGING_BYTES = LINES * STAGING_LINE_BYTES;

  // Folded channels `first_row` and on of outer phase `outer`, in one group.
  struct Rows {
    Index group, outer, first_row;
  };

  DEVICE Scatter(u8* staging, int consumer)
      : staging_(staging), barrier_(1 + consumer), threads_{threadIdx.x % WARPGROUP} {}

  // `value_of(i)` is element `i` of the lane's fragment.
  template <int WIDTH, class ValueOf>
  DEVICE void put(const Params& p, const View& view, Stored* tensor, const Rows& rows,
                  Index first_pixel, ValueOf value_of) const {
#pragma unroll
    for (int first = 0; first < WIDTH; first += BATCH) {
      stage_batch<WIDTH>(first, value_of);
      copy_out(p, view, tensor, rows, first_pixel + first, smaller(BATCH, WIDTH - first));
    }
  }

  // Starts to bring the epilogue's inputs into L2, 64 bytes at a time.
  template <int WIDTH>
  DEVICE void prefetch(const Params& p, const View& view, const Rows& rows,
                       Index first_pixel) const {
    constexpr int GRANULE = 64 / sizeof(Element);
    constexpr int ROW_STEP = View::lines_adjoin ? GRANULE : ADJACENT, ROWS = 64 / ROW_STEP;
    constexpr int PIXEL_STEP = GRANULE / ROW_STEP, PIXELS = ceil_div(WIDTH, PIXEL_STEP);
#pragma unroll 1
    for (u32 i = threads_.member; i < ROWS * PIXELS; i += WARPGROUP) {
      const Spot pixel = pixel_spot(p, view, rows.group, first_pixel + i / ROWS * PIXEL_STEP);
      const Spot channel = channel_spot(view, rows.outer, rows.first_row + i % ROWS * ROW_STEP);
      if (is_inside(view, pixel, channel)) Epilogue::prefetch(p, pixel.offset + channel.offset);
    }
  }

  template <int WIDTH, class ValueOf>
  DEVICE void finish(const Params& p, const View& view, const Rows& rows, Index first_pixel,
                     Index image_end, WarpChannels& channels, ValueOf value_of) const {
    constexpr int BATCH_RUNS = PASSES * STEPS, OWNED = STEPS * ADJACENT;
    constexpr int RUNS = ceil_div(WIDTH, Threads::RUN_THREADS * VECTOR) * STEPS;
    static_assert(Epilogue::SUMS == 0 || (View::lines_adjoin && OWNED == OWNED_CHANNELS),
                  "sums need lanes that own their channels");
    Pending pending[AHEAD];
    const auto fetch = [&](int run) {
      if (run >= RUNS) return;
      const int first = threads_.run(run / STEPS) * VECTOR;
      const Spot pixel = pixel_spot(p, view, rows.group, first_pixel + first);
      const Spot channel = channel_spot(view, rows.outer, rows.first_row + row_of(run % STEPS));
      const bool is_in_tile = (run < RUNS - STEPS || first < WIDTH) &&
                              (!Epilogue::BY_IMAGE || first_pixel + first < image_end);
      const Place place = {pixel.offset + channel.offset,
                           is_in_tile && is_inside(view, pixel, channel)};
      pending[run % AHEAD] = {place, Epilogue::fetch<RUN>(p, place)};
    };
#pragma unroll
    for (int run = 0; run < AHEAD; ++run) fetch(run);

    Epilogue::Terms terms[OWNED];
    WarpChannels::OwnTotals totals = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (run % BATCH_RUNS == 0) stage_batch<WIDTH>(run / BATCH_RUNS * BATCH, value_of);
      const int row = row_of(run % STEPS), owned = run % STEPS * ADJACENT;
      // A few channels' terms are kept, and more are asked for again.
#pragma unroll
      for (int e = 0; e < ADJACENT && (run < STEPS || OWNED > OWNED_CHANNELS); ++e) {
        terms[owned + e] = channels.terms_at(row + e, (owned + e) % 2);
      }
      RawRun<RUN> values;
      const int first = threads_.run(run % BATCH_RUNS / STEPS) * VECTOR;
      values.fetch(reinterpret_cast<const Stored*>(place(row, first)));
      const Pending& own = pending[run % AHEAD];
      const auto outputs = Epilogue::evaluate<true, RUN>(
          p, own.inputs, [&](int, int e) { return values.get((const Stored*)nullptr, e); },
          [&](int e) -> const auto& { return terms[owned + e % ADJACENT]; },
          [&](int e) -> auto& { return totals[(owned + e % ADJACENT) % OWNED_CHANNELS]; },
          own.place.exists);
      Epilogue::write<RUN>(p, own.place, outputs);
      fetch(run + AHEAD);
    }
    channels.add(totals);
  }

 private:
  // A thread's lines are consecutive unless its neighbours' adjoin them, so that they tend to share
  // their phases.
  DEVICE int row_of(int step) const {
    return (View::lines_adjoin ? threads_.line(step) : threads_.line(0) * STEPS + step) * ADJACENT;
  }

  template <int WIDTH, class ValueOf>
  DEVICE void stage_batch(int first, ValueOf value_of) const {
    sync();
#pragma unroll
    for (int pixel = 0; pixel < BATCH; pixel += STAGED_PIXELS) {
      if (first + pixel >= WIDTH) break;
      stage(pixel, [&](int i) { return value_of((first + pixel) / 2 + i); });
    }
    sync();
  }

  // A barrier that is named at run time counts as all 16, which would keep other blocks out.
  DEVICE void sync() const {
    if (WARP_SLABS == 1) return sync_warpgroup(barrier_);
    barrier_ == 1 ? sync_warpgroup(1) : sync_warpgroup(2);
  }

  DEVICE u8* place(int row, int pixel) const {
    return staging_ + row / ADJACENT * STAGING_LINE_BYTES +
           (pixel * ADJACENT + row % ADJACENT) * sizeof(Stored);
  }

  // Stages the warp's part of STAGED_PIXELS pixels.
  template <class ValueOf>
  DEVICE void stage(int first_pixel, ValueOf value_of) const {
    const u32 lane = threads_.member % 32, warp = threads_.member / 32;
    if constexpr (WARP_SLABS == 1 && sizeof(Stored) == 2 && (ADJACENT == 1 || ADJACENT == 8)) {
      Unit pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.at[i] = narrow_pair<Stored>(value_of(2 * i), value_of(2 * i + 1));
      const int row = warp * 16 + lane / 8 % 2 * 8, pixel = first_pixel + lane / 16 * 8;
      if (ADJACENT == 1) store_matrices(shared_address(place(row + lane % 8, pixel)), pairs);
      if (ADJACENT == 8)
        store_matrices_transposed(shared_address(place(row, pixel + lane % 8)), pairs);
    } else {
#pragma unroll
      for (int i = 0; i < STAGED_PIXELS / 2; i += 4) {
        const int row = (WARP_SLABS == 1 ? warp : i / 4) * 16 + lane / 4 * (PAIRS_ROWS ? 2 : 1),
                  pixel = first_pixel + (WARP_SLABS == 1 ? i / 4 : warp) * 8 + lane % 4 * 2;
        const float a = value_of(i), b = value_of(i + 1), c = value_of(i + 2), d = value_of(i + 3);
        if constexpr (!PAIRS_ROWS) {
          store(place(row, pixel), narrow<Stored>({a, b}));
          store(place(row + 8, pixel), narrow<Stored>({c, d}));
        } else if constexpr (ADJACENT == 2) {
          store(place(row, pixel), narrow<Stored>({a, c, b, d}));
        } else {
          store(place(row, pixel), narrow<Stored>({a, c}));
          store(place(row, pixel + 1), narrow<Stored>({b, d}));
        }
      }
    }
  }

  DEVICE void copy_out(const Params& p, const View& view, Stored* tensor, const Rows& rows,
                       Index first_pixel, int pixels) const {
    constexpr int IN_FLIGHT = smaller(STEPS, 8);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (pass * Threads::RUN_THREADS * VECTOR >= pixels) break;
      const int first = threads_.run(pass) * VECTOR;
      Spot pixel = pixel_spot(p, view, rows.group, first_pixel + first);
      if (pixels < BATCH) pixel.exists &= first < pixels;
#pragma unroll
      for (int step = 0; step < STEPS; step += IN_FLIGHT) {
        Run runs[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) runs[i] = load<Run>(place(row_of(step + i), first));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const Spot channel = channel_spot(view, rows.outer, rows.first_row + row_of(step + i));
          if (is_inside(view, pixel, channel))
            write(p, view, tensor + pixel.offset + channel.offset, pixel, runs[i]);
        }
      }
    }
  }

  // A strided data gradient of a one-tap axis has gaps that no tap reaches. They get their zeros
  // with the element before them, which keeps whole lines of memory together.
  static DEVICE void write(const Params& p, const View& view, Stored* address, const Spot& pixel,
                           const Run& run) {
    constexpr int WIDENING = View::widens ? 2 : 1;
    const auto values = reinterpret<Vector<Bits, VECTOR * ADJACENT>>(run);
    Vector<Bits, WIDENING * VECTOR * ADJACENT> widened = {};
#pragma unroll
    for (int i = 0; i < VECTOR * ADJACENT; ++i) widened.at[WIDENING * i] = values.at[i];
    using Wide = Words<WIDENING * RUN_BYTES>;
    if constexpr (MAY_STREAM && sizeof(Wide) == sizeof(Unit)) {
      store_streaming(address, reinterpret<Unit>(widened), p.streams_result);
    } else {
      store(address, reinterpret<Wide>(widened));
    }
#pragma unroll 8
    for (int gap = 1; gap < View::span(0) * View::span(1) * View::span(2) / WIDENING; ++gap) {
      Index digits = gap, offset = 0;
      bool inside = true;
#pragma unroll
      for (int axis = 2; axis >= 0; --axis) {
        const Index at = take_digit(digits, View::span(axis) / (axis == 2 ? WIDENING : 1));
        inside &= at == 0 || pixel.at[axis] + at < view.size(axis);
        offset += at * view.stride(2 + axis);
      }
      if (inside) store(address + offset, Wide{});
    }
  }

  u8* const staging_;
  const u32 barrier_;
  const Threads threads_;
};
