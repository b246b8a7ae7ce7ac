// A fusion with no product, over [images, pixels, channels], or [images, channels, pixels] if
// PLANAR.
//
// A run is VECTOR adjacent elements: channels of one pixel or, if PLANAR, pixels of one channel.
// A *row* is a pixel or, if PLANAR, a run. A *segment* is the rows that share terms and sums: one
// image's if the steps tell images apart, and otherwise all. A block is `slices` rows by `lanes`
// runs, and takes `rounds` times UNROLL such sets of rows of one segment.
//
// If RAGGED, planes start anywhere. Runs stay aligned, and a plane's ends go element by element.
//
// Blocks go through memory backwards. What the kernel before wrote last is still in L2, and so is
// what the next one reads first.
//
// Expects
//   EpilogueSteps, READS_VALUE, p.value, PLANAR, RAGGED, VECTOR, UNROLL, RESIDENT_BLOCKS
//   p.channels, p.pixels, p.plane_runs    the last of one channel of one image, if PLANAR
//   p.segment_images, p.segment_rows, p.lanes, p.slices, p.channel_tiles
//   p.parts, p.part_step                  the blocks of a segment and tile, and the rows between
//                                         them
//   p.rounds, p.round_step
#include "common/fusion/block_sums.cuh"
#include "ptx/grid.cuh"

using Steps = Fusion<EpilogueSteps>;

constexpr int OWNED = PLANAR ? 1 : VECTOR;

struct Block {
  Index segment, part, first_channel;
  int channels, lane, slice;

  DEVICE explicit Block(const Params& p) {
    segment = gridDim.x - 1 - blockIdx.x;
    first_channel = take_digit(segment, p.channel_tiles) * Index(p.lanes) * OWNED;
    part = take_digit(segment, p.parts);
    channels = smaller<Index>(Index(p.lanes) * OWNED, p.channels - first_channel);
    Index thread = threadIdx.x;
    lane = take_digit(thread, p.lanes);
    slice = thread;
  }

  DEVICE bool has_work(const Params& p) const {
    return slice < p.slices && lane * OWNED < channels;
  }

  DEVICE Place place_of(const Params& p, Index row) const {
    bool exists = has_work(p) && row < p.segment_rows;
    row = exists ? row + segment * p.segment_rows : 0;
    const Index run = PLANAR ? take_digit(row, p.plane_runs) : 0;
    const Index line = row * p.channels + first_channel + lane * OWNED;
    Index offset = PLANAR ? (line * Index(p.plane_runs) + run) * VECTOR : line;
    if constexpr (RAGGED) {
      offset = (ceil_div<Index>(line * p.pixels, VECTOR) + run) * VECTOR;
      exists &= offset + VECTOR <= (line + 1) * p.pixels;
    }
    return {exists ? offset : 0, exists};
  }

  // Each plane has VECTOR places before its first run, and as many after its last.
  DEVICE Place loose_place_of(const Params& p, Index index) const {
    const Index element = take_digit(index, VECTOR), is_tail = take_digit(index, 2);
    const Index line = (segment * p.segment_images + index) * p.channels + first_channel;
    const Index edge = (line + is_tail) * p.pixels, offset = edge / VECTOR * VECTOR + element;
    const bool exists = edge % VECTOR != 0 && (offset < edge) == is_tail;
    return {exists ? offset : 0, exists};
  }
};

// The loads of one round.
struct Round {
  Place places[UNROLL];
  RawRun<VECTOR> values[UNROLL];
  Steps::Inputs<VECTOR> inputs[UNROLL];

  DEVICE void fetch(const Params& p, const Block& block, Index round) {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index row =
          block.part * p.part_step + round * p.round_step + i * p.slices + block.slice;
      places[i] = block.place_of(p, row);
      if (READS_VALUE) values[i].fetch(p.value + places[i].offset);
      inputs[i] = Steps::fetch<VECTOR>(p, places[i]);
    }
  }
};

// One thread computes each channel's terms, as a lane's own loads would be far apart.
DEVICE void share_terms(const Params& p, const Block& block, Steps::Terms (&own)[OWNED]) {
  if constexpr (Steps::TERMS == 0) return;
  auto table = reinterpret_cast<Sum(*)[THREADS]>(shared_memory());
  if (threadIdx.x < block.channels) {
    const Index channel = block.first_channel + threadIdx.x;
    const auto terms = Steps::terms_of(p, channel, block.segment * p.channels);
#pragma unroll
    for (int t = 0; t < Steps::TERMS; ++t) table[t][threadIdx.x] = terms.at[t];
  }
  __syncthreads();
  if (!block.has_work(p)) return;
#pragma unroll
  for (int t = 0; t < Steps::TERMS; ++t) {
    const auto run = load<Vector<Sum, OWNED>>(&table[t][block.lane * OWNED]);
#pragma unroll
    for (int i = 0; i < OWNED; ++i) own[i].at[t] = run.at[i];
  }
}

DEVICE void finish_ends(const Params& p, const Block& block, const Steps::Terms& terms,
                        Steps::Totals& totals) {
  const Index count = p.segment_images * 2 * VECTOR, step = Index(p.parts) * THREADS;
#pragma unroll 1
  for (Index index = block.part * THREADS + threadIdx.x; index < count; index += step) {
    const Place place = block.loose_place_of(p, index);
    const Sum value = READS_VALUE ? widen(p.value[place.offset]) : 0;
    const auto outputs = Steps::evaluate<true, 1>(
        p, Steps::fetch<1>(p, place), [&](int, int) { return value; },
        [&](int) -> const auto& { return terms; }, [&](int) -> auto& { return totals; },
        place.exists);
    Steps::write<1>(p, place, outputs);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const Block block(p);
  await_prior_grid();
  release_next_grid();

  Round loaded;
  loaded.fetch(p, block, p.rounds - 1);
  Steps::Terms terms[OWNED] = {};
  Steps::Totals totals[OWNED] = {};
  share_terms(p, block, terms);
#pragma unroll 1
  for (Index round = p.rounds - 1;;) {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const auto outputs = Steps::evaluate<true, VECTOR>(
          p, loaded.inputs[i],
          [&](int, int e) { return READS_VALUE ? loaded.values[i].get(p.value, e) : 0; },
          [&](int e) -> const auto& { return terms[e % OWNED]; },
          [&](int e) -> auto& { return totals[e % OWNED]; }, loaded.places[i].exists);
      Steps::write<VECTOR>(p, loaded.places[i], outputs);
    }
    if (round-- == 0) break;
    loaded.fetch(p, block, round);
  }
  if (RAGGED) finish_ends(p, block, terms[0], totals[0]);
  write_block_sums<THREADS>(p, totals, p.lanes, p.slices, block.slice,
                            block.segment * Index(p.parts) + block.part,
                            {block.first_channel + block.lane * OWNED, block.has_work(p)});
}
