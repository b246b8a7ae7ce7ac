// Any float32 `Product` by `wgmma`, as six products of the factors' thirds: see loader.cuh.
//
// Blocks are persistent. A tile is 64 lines of one factor for each consumer warpgroup, which loads
// them into registers, by WIDTH lines of the other. pack.cu has cut that one, and one thread
// copies it in bulk through a ring of stages.
//
// Tensor cores truncate as they add, so they sum one stage only, from its smallest products up.
// The stages are added with rounding. The three products that are left out come to 4e-8 of a
// term on average, and at most 2^-21.
//
// Expects
//   WIDTH, STAGES, CONSUMER_REGISTERS, PRODUCER_REGISTERS
//   PAIRS_ADJOIN                          whether a lane's two results are adjacent
//   p.tiles, p.band_width, p.band_tiles, p.split_depth
#include "common/fusion/epilogue.cuh"
#include "common/hopper/share.cuh"
#include "hopper_thirds/loader.cuh"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1;
constexpr int STAGE_UNITS = LINE_UNITS * WIDTH, STAGE_BYTES = STAGE_UNITS * sizeof(Unit);
static_assert(STAGES * STAGE_BYTES + BARRIER_BYTES <= SHARED_BYTES, "the ring must fit");

using Loader = ThirdsLoader<LOADS_B>;
using Sums = float[1][WIDTH / 2];

struct Job {
  Index slice, loaded_tile, packed_tile, split;
  Index begin, end;  // Of the depth.

  // A stride's phases write between each other, so slices run together. Tiles go along a band of
  // the packed factor before they go across, so that a wave's factors stay in L2.
  DEVICE Job(const Params& p, Index index) {
    slice = take_digit(index, p.slices);
    Index tile = take_digit(index, p.tiles);
    const Index band = tile / p.band_tiles;
    tile -= band * Index(p.band_tiles);
    const Index width = smaller<Index>(p.band_width, p.packed_tiles - band * p.band_width);
    packed_tile = band * p.band_width + take_digit(tile, width);
    loaded_tile = tile;
    split = index;
    begin = split * p.split_depth;
    end = smaller<Index>(begin + p.split_depth, p.depth);
  }

  DEVICE Index stage_from(const Product& product, Index first) const {
    return first_with_terms<STAGE_DEPTH>(product, first, end);
  }

  DEVICE Index first_line(int warp) const { return (loaded_tile * CONSUMERS * 4 + warp) * 16; }
};

DEVICE void produce(const Params& p) {
  await_prior_grid();
  Ring<STAGES> ring;
  for (Share share(p); share.has_item(p); share.advance(p)) {
    const Job job(p, share.item);
    const Product product(p, job.slice);
    const Index first_stage = (job.slice * p.packed_tiles + job.packed_tile) * p.stages;
    for (Index first = job.stage_from(product, job.begin); first < job.end;
         first = job.stage_from(product, first + STAGE_DEPTH), ring.advance()) {
      ring.await_empty();
      barrier_arrive_expecting(ring.full(), STAGE_BYTES);
      load_bulk(shared_address(shared_memory()) + ring.stage * STAGE_BYTES,
                p.packed + (first_stage + first / STAGE_DEPTH) * STAGE_UNITS, STAGE_BYTES,
                ring.full());
    }
  }
}

// Starts to replace `sums` with the stage's.
DEVICE void multiply_stage(Sums& sums, const Thirds& loaded, int stage) {
  const auto packed = Descriptor::of(shared_address(shared_memory()) + stage * STAGE_BYTES,
                                     WIDTH * sizeof(Unit), 128);
  wgmma_begin();
#pragma unroll
  for (int order = THIRDS - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i < (order + 1) * STEPS; ++i) {
      const int third = i / STEPS, step = i % STEPS;
      const u64 b = packed.at(((order - third) * THIRD_UNITS + step * 2) * WIDTH);
      if (order == THIRDS - 1 && i == 0) {
        wgmma_anew(sums[0], loaded[third][step], b);
      } else {
        wgmma<bf16, false>(sums[0], loaded[third][step], b);
      }
    }
  }
  wgmma_commit();
}

// A lane holds pairs of the packed factor's outer indices, for one or two of the loaded factor's.
DEVICE void store_tile(const Params& p, const Product& product, Sums& sums, const Job& job,
                       int warp) {
  constexpr int PACKED_LINES = PRODUCTS / Loader::LINES;
  const int lane = threadIdx.x % 32;
  const Index first_loaded = job.first_line(warp) / Loader::LINES + lane / 4;
  const Index first_packed = job.packed_tile * (WIDTH / PACKED_LINES) + lane % 4 * 2;
  constexpr int PAIRS = WIDTH / 4 / PRODUCTS;
  constexpr bool LOADS = Epilogue::LOADS + Epilogue::TERMS + HAS_BIAS + HAS_UP_BIAS > 0;
  constexpr int GROUP = LOADS && !SPLIT ? 8 : 1;
  finish_loose_runs<PAIRS, GROUP, 2>(p, job.split, [&](int pair, auto& run) {
    const int block = pair / (2 / Loader::LINES), half = pair % (2 / Loader::LINES);
    const Index loaded = first_loaded + half * 8, packed = first_packed + block * 8;
    const auto row = [&](int e) { return LOADS_B ? packed + e : loaded; };
    const auto column = [&](int e) { return LOADS_B ? loaded : packed + e; };
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      run.places[e] = product.c_column(column(e));
      run.places[e].offset += product.c_row(row(e));
      run.places[e].exists &=
          row(e) < p.rows && column(e) < p.columns && product.c_inside(row(e), column(e));
    }
    run.is_vector = PAIRS_ADJOIN && run.places[1].exists && run.places[0].offset % 2 == 0;
    const auto sum_of = [&](int n, int e) {
      return sums[0][block * PACKED_LINES * 4 + half * 2 + n * (LOADS_B ? 2 : 4) + e];
    };
    run.evaluate(p, sum_of, [&](int e) {
      return product.channel(smaller<Index>(row(e), p.rows - 1),
                             smaller<Index>(column(e), p.columns - 1));
    });
  });
}

DEVICE void consume(const Params& p, int warp) {
  Loader loader;
  // Starts a job's loads, and gives their depth.
  const auto begin = [&](Index index) {
    const Job job(p, index);
    const Product product(p, job.slice);
    const Index first = job.stage_from(product, job.begin);
    loader.place(p, product, job.first_line(warp));
    loader.fetch(product, first, job.end);
    return first;
  };
  Ring<STAGES> ring;
  Index first = begin(blockIdx.x);
  for (Share share(p); share.has_item(p);) {
    const Job job(p, share.item);
    const Product product(p, job.slice);
    Sums sums = {}, stage_sums;
#pragma unroll 1
    for (; first < job.end; ring.advance()) {
      Thirds thirds;
      loader.cut(thirds);
      first = job.stage_from(product, first + STAGE_DEPTH);
      loader.fetch(product, first, job.end);
      ring.await_full();
      multiply_stage(stage_sums, thirds, ring.stage);
      wgmma_wait<0>();
      pin_registers(stage_sums);
      Release<>{ring.empty()}.settle();
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) sums[0][i] += stage_sums[0][i];
    }
    share.advance(p);
    if (share.has_item(p)) first = begin(share.item);
    store_tile(p, product, sums, job, warp);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    Share::init();
    Ring<STAGES>::init(1, 4 * CONSUMERS);
  }
  __syncthreads();
  follow_own_grid();
  release_next_grid();

  if (warp < 4 * CONSUMERS) {
    set_registers<CONSUMER_REGISTERS>();
    consume(p, warp);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == CONSUMERS * WARPGROUP) produce(p);
    if (warp == 4 * CONSUMERS + 1) attend_roll_call(p);
  }
}
