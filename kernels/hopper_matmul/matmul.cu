// x[rows, depth] * weight[columns, depth]^T -> result[rows, columns], by TMA and `wgmma`.
//
// Blocks are persistent. One producer thread fills a ring of stages, each a swizzled line of 128
// bytes of depth for every row and column of the tile. Each consumer warpgroup multiplies
// ROW_BLOCKS blocks of 64 rows by all the tile's columns, or, if ALTERNATE, owns every other tile.
// A gate's two weights lie one after the other in the stage, and are one instruction's operand.
// The two blocks of a cluster take neighbouring tiles, and each loads half of what they share, or
// they take the two halves of one tile's depth.
//
// Expects
//   p.rows, p.columns, p.depth, p.maps, TILE_ROWS, TILE_COLUMNS, STAGES, ALTERNATE, STORING
//   SHARES_INPUT, SHARES_WEIGHT           what a cluster loads once
//   SHARES_SUMS                           whether it has one tile, of two splits: see halves.cuh
//   INPUT_TRANSPOSED, WEIGHT_TRANSPOSED
//   INPUT_BOXES, p.input_box,             TMA's boxes in a stage, and the outer indices of each
//   WEIGHT_BOXES, p.weight_box
//   WEIGHT_PANEL                          the elements of its lines
//   SHARES_DEPTH                          whether a cluster has one tile, and its items are stages
//   p.tiles, p.row_tiles, p.band_rows, p.band_tiles, p.split_depth
//   p.image_rows, p.image_tiles           for steps that tell images apart
//   p.reads_weight_once,                  what L2 should drop first
//   p.reads_input_at_once
#include "common/fusion/epilogue.cuh"
#include "common/hopper/share.cuh"
#include "hopper_matmul/halves.cuh"
#include "hopper_matmul/load.cuh"
#include "hopper_matmul/store_runs.cuh"
#include "hopper_matmul/swapped.cuh"

constexpr bool SWAPPED = STORING == Storing::swapped;
constexpr int CONSUMERS = THREADS / WARPGROUP - 1;
constexpr int SHARERS = ALTERNATE ? 1 : CONSUMERS;
constexpr int ROW_BLOCKS = ceil_div(TILE_ROWS, 64) / SHARERS;
constexpr int TILE_DEPTH = LINE_BYTES / sizeof(Element);
constexpr int INPUT_BYTES = TILE_ROWS * LINE_BYTES;
constexpr int WEIGHT_BYTES =
    (WEIGHT_TRANSPOSED ? WEIGHT_BOXES * WEIGHT_PANEL : TILE_COLUMNS) * LINE_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + PRODUCTS * WEIGHT_BYTES;
// A transposed factor comes in panels of TILE_DEPTH lines. The weight's may be narrow.
constexpr int WEIGHT_LINE = WEIGHT_PANEL * sizeof(Element);
static_assert(STAGES * STAGE_BYTES + CONSUMERS * 4 * STORE_SLOTS * SLOT_BYTES + BARRIER_BYTES <=
                  SHARED_BYTES,
              "the stages and the stores' slots must fit");

constexpr int LOADERS = SHARES_INPUT || SHARES_WEIGHT ? 2 : 1;
using TileHalves = Halves<4 * SHARERS, STAGES * STAGE_BYTES>;

// `p.maps` has the input, each weight and then, if TMA stores them, the result and any others.
constexpr int INPUT_MAP = 0, WEIGHT_MAP = 1, RESULT_MAP = 1 + PRODUCTS;

// A block's next piece of work. It runs every phase of a tile before it moves on.
struct Job {
  Share share;
  int phase = 0;

  DEVICE explicit Job(const Params& p) : share(p) {}

  DEVICE void advance(const Params& p) {
    if (SHARES_DEPTH || SHARES_SUMS) {
      share.item = p.items;
    } else if (PHASES == 1 || ++phase == PHASES) {
      phase = 0, share.advance(p);
    }
  }
};

struct Tile {
  Index row, column, split;
  int phase;
  Index begin, end;  // Of the depth.
  Index image, end_row;
};

// Tiles go down a band of rows before they go across, so that a wave's factors stay in L2.
template <class P>
DEVICE Tile tile_of(const P& p, const Job& job) {
  const int rank = blockIdx.x % CLUSTER;
  Index split = job.share.item;
  Index index = take_digit(split, p.tiles);
  const Index band = index / p.band_tiles;
  index -= band * Index(p.band_tiles);
  const Index height = smaller<Index>(p.band_rows, p.row_tiles - band * p.band_rows);
  Index row = band * p.band_rows + index % height, column = index / height;
  if (SHARES_WEIGHT) row = 2 * row + rank;
  if (SHARES_INPUT) column = 2 * column + rank;
  if (SHARES_SUMS) split = rank;
  Index begin = split * p.split_depth, end = smaller<Index>(begin + p.split_depth, p.depth);
  if constexpr (PHASES > 1) begin = p.phase_depths[job.phase], end = p.phase_depths[job.phase + 1];
  // For steps that tell images apart, each image starts a tile.
  Index image = 0, first_row = row * TILE_ROWS, end_row = p.rows;
  if (Epilogue::BY_IMAGE) {
    image = smaller<Index>(row / p.image_tiles, p.summed_images - 1);
    first_row += image * (p.image_rows - Index(p.image_tiles) * TILE_ROWS);
    end_row = (image + 1) * p.image_rows;
  }
  return {first_row, column * TILE_COLUMNS, split, job.phase, begin, end, image, end_row};
}

// Memory would idle from the last kernel's last load until this one may start. L2 is coherent, so
// weights that come from memory anyway can be on their way by then. Much more than
// 64 KiB a block delays the loads that are needed first.
DEVICE void prefetch_weights(const Params& p) {
  constexpr int STEPS = ceil_div(64 << 10, PRODUCTS * WEIGHT_BYTES);
  const Tile tile = tile_of(p, Job(p));
  const Index end = smaller<Index>(tile.end, tile.begin + STEPS * TILE_DEPTH);
  for (Index depth = tile.begin; depth < end; depth += TILE_DEPTH) {
#pragma unroll
    for (int box = 0; box < PRODUCTS * WEIGHT_BOXES; ++box) {
      const Index outer = tile.column + box % WEIGHT_BOXES * p.weight_box;
      const TensorMap& map = p.maps[WEIGHT_MAP + box / WEIGHT_BOXES];
      WEIGHT_TRANSPOSED ? prefetch_box(map, outer, depth) : prefetch_box(map, depth, outer);
    }
  }
}

// Splits that share the depth take its stages in turns, from the last: a data gradient may have
// left those in L2.
template <class Visit>
DEVICE void for_each_stage(const Params& p, const Tile& tile, Visit visit) {
  if constexpr (SHARES_DEPTH) {
    for (Share share(p); share.has_item(p); share.advance(p)) {
      visit((p.items - 1 - share.item) / p.tiles * TILE_DEPTH);
    }
  } else {
    for (Index depth = tile.begin; depth < tile.end; depth += TILE_DEPTH) visit(depth);
  }
}

DEVICE void produce(const Params& p) {
  Ring<STAGES> ring;
  for (Job job(p); job.share.has_item(p); job.advance(p)) {
    const Tile tile = tile_of(p, job);
    for_each_stage(p, tile, [&](Index depth) {
      const u32 stage = shared_address(shared_memory()) + ring.stage * STAGE_BYTES;
      ring.await_empty();
      barrier_arrive_expecting(ring.full(),
                               INPUT_BOXES * p.input_box * LINE_BYTES +
                                   PRODUCTS * WEIGHT_BOXES * p.weight_box * LINE_BYTES);
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) {
        const Delivery to = {stage + INPUT_BYTES + n * WEIGHT_BYTES, ring.full(),
                             p.reads_weight_once != 0};
        load_factor<WEIGHT_FORM, WEIGHT_BOXES, WEIGHT_TRANSPOSED, SHARES_WEIGHT>(
            p, to, p.maps[WEIGHT_MAP + n], tile.column, p.columns, depth, p.weight_box,
            n * WEIGHT_BOXES);
      }
      load_factor<INPUT_FORM, INPUT_BOXES, INPUT_TRANSPOSED, SHARES_INPUT>(
          p, {stage, ring.full(), p.reads_input_at_once != 0}, p.maps[INPUT_MAP], tile.row, p.rows,
          depth, p.input_box, 0);
      ring.advance();
    });
  }
  // The other block's consumers still arrive at this block's barriers, so it must outlast them.
  if (LOADERS > 1) {
    for (int i = 0; i < STAGES; ++i, ring.advance()) ring.await_empty();
  }
}

using Sums = float[ROW_BLOCKS][PRODUCTS * TILE_COLUMNS / 2];

// Past the input's last row the instruction reads whatever the stage holds. Those rows of its
// result are never stored.
DEVICE void multiply_stage(Sums& sums, int stage, int first_row) {
  const u32 address = shared_address(shared_memory()) + stage * STAGE_BYTES;
  const auto lines = [](u32 first, int bytes) {
    return Descriptor::of(first, TILE_DEPTH * bytes, 8 * bytes, bytes);
  };
  const auto input = lines(address + first_row * LINE_BYTES, LINE_BYTES);
  const auto weight = lines(address + INPUT_BYTES, WEIGHT_LINE);
  constexpr int LINE_UNITS = LINE_BYTES / sizeof(Unit);
  constexpr int INPUT_STEP = INPUT_TRANSPOSED ? 16 * LINE_UNITS : 2;
  constexpr int WEIGHT_STEP = WEIGHT_TRANSPOSED ? 16 * WEIGHT_LINE / sizeof(Unit) : 2;
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) {
      wgmma<Factor, INPUT_TRANSPOSED && !SWAPPED, WEIGHT_TRANSPOSED>(
          sums[block], input.at(block * 64 * LINE_UNITS + step * INPUT_STEP),
          weight.at(step * WEIGHT_STEP));
    }
  }
  wgmma_commit();
}

DEVICE void add_biases(const Params& p, Sums& sums, Index first_column) {
#pragma unroll
  for (int i = 0; i < PRODUCTS * TILE_COLUMNS / 4; ++i) {
    const int product = i / (TILE_COLUMNS / 4), pair = i % (TILE_COLUMNS / 4) / 2;
    const Index column = first_column + pair * 8 + threadIdx.x % 4 * 2 + i % 2;
    const float bias = bias_of(p, product, smaller<Index>(column, p.columns - 1));
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) {
      sums[block][i / 2 * 4 + i % 2] += bias;
      sums[block][i / 2 * 4 + i % 2 + 2] += bias;
    }
  }
}

DEVICE void add_row_biases(const Params& p, Sums& sums, Index first_row) {
#pragma unroll
  for (int i = 0; i < 2 * ROW_BLOCKS; ++i) {
    const Index row = first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4;
    const float bias = bias_of(p, 0, smaller<Index>(row, p.rows - 1));
#pragma unroll
    for (int n = 0; n < TILE_COLUMNS / 4; ++n) sums[i / 2][n / 2 * 4 + i % 2 * 2 + n % 2] += bias;
  }
}

// For steps that need nothing but the sums.
template <class Sums>
DEVICE void store_boxes(const Params& p, BoxStore& out, const Sums& sums, const Tile& tile,
                        Index row) {
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block, row += 64) {
    if (row >= p.rows || tile.column >= p.columns) break;
    const auto put = [&](void* matrix, int map, auto value_of) {
      out.put<TILE_COLUMNS>(static_cast<Stored*>(matrix), p.maps[STORES_BY_TMA ? map : 0], row,
                            tile.column, tile.phase, value_of);
    };
    const auto sum_of = [&](int n, int i) { return sums[block][n * TILE_COLUMNS / 2 + i]; };
    if constexpr (SPLIT) {
#pragma unroll
      for (int n = 0; n < PRODUCTS; ++n) {
        put(p.partials + (tile.split * PRODUCTS + n) * p.elements, 0,
            [&](int i) { return sum_of(n, i); });
      }
    } else {
      Epilogue::for_each_store(p, [&](int result, void* matrix) {
        put(matrix, RESULT_MAP + result, [&](int i) {
          const auto no_terms = [](int) { return Epilogue::Terms{}; };
          return Epilogue::evaluate<1>(
                     p, {}, [&](int n, int) { return sum_of(n, i); }, no_terms)
              .at[result][0];
        });
      });
    }
  }
}

// For other steps, on rows that are not aligned.
template <class Sums>
DEVICE void store_pairs(const Params& p, const Sums& sums, const Tile& tile, Index row) {
  const int lane = threadIdx.x % 32;
  finish_loose_runs<ROW_BLOCKS * TILE_COLUMNS / 4, 8, 2>(p, tile.split, [&](int n, auto& run) {
    const int block = n / (TILE_COLUMNS / 4), pair = n % (TILE_COLUMNS / 4);
    const Index line = row + block * 64 + pair % 2 * 8 + lane / 4;
    const Index column = tile.column + pair / 2 * 8 + lane % 4 * 2;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      run.places[e] = {line * p.columns + column + e, line < p.rows && column + e < p.columns};
    }
    run.is_vector = run.places[1].exists && run.places[0].offset % 2 == 0;
    run.evaluate(
        p,
        [&](int product, int e) { return sums[block][product * TILE_COLUMNS / 2 + 2 * pair + e]; },
        [&](int e) { return smaller<Index>(column + e, p.columns - 1); });
  });
}

// The mainloop of one tile. Its last products are still running.
DEVICE Release<LOADERS> multiply_tile(const Params& p, const Tile& tile, Sums& sums,
                                      Ring<STAGES>& ring, int first_row) {
  Release<LOADERS> used;
  for_each_stage(p, tile, [&](Index) {
    ring.await_full();
    if constexpr (SWAPPED) {
      const u8* stage = shared_memory() + ring.stage * STAGE_BYTES;
      multiply_swapped(sums, stage + first_row * LINE_BYTES, stage + INPUT_BYTES, used);
    } else {
      multiply_stage(sums, ring.stage, first_row);
      wgmma_wait<1>();
      used.settle();
    }
    used = {ring.empty()};
    ring.advance();
  });
  return used;
}

template <Storing HOW>
DEVICE void consume(const Params& p, int warp) {
  const int consumer = warp / 4;
  const bool finishes = !SHARES_SUMS || TileHalves::adds(warp);
  const int first_row = consumer % SHARERS * ROW_BLOCKS * 64;
  u8* slots = shared_memory() + STAGES * STAGE_BYTES + warp * STORE_SLOTS * SLOT_BYTES;
  Choose<HOW == Storing::runs, RunStore<ROW_BLOCKS>, BoxStore> out(p, slots);
  if constexpr (HOW == Storing::runs) out.place_terms(tile_of(p, Job(p)).column);
  Ring<STAGES> ring;
  Turns turns(consumer);
  int owner = 0;
  for (Job job(p); job.share.has_item(p); job.advance(p), owner ^= 1) {
    const Tile tile = tile_of(p, job);
    if (ALTERNATE && owner != consumer) {
      ring.skip(ceil_div<Index>(tile.end - tile.begin, TILE_DEPTH));
      continue;
    }
    const Corner corner = {tile.row + first_row + warp % 4 * 16, tile.column, tile.end_row,
                           tile.image, tile.phase};
    if constexpr (HOW == Storing::runs) {
      if (finishes) out.begin(corner);
    }
    Sums sums = {};
    pin_registers(sums);
    if (ALTERNATE) turns.await();
    Release<LOADERS> used = multiply_tile(p, tile, sums, ring, first_row);
    if (ALTERNATE) turns.pass();
    wgmma_wait<0>();
    pin_registers(sums);
    SWAPPED ? used.settle_after_loads() : used.settle();
    if constexpr (SHARES_SUMS) TileHalves::join(sums, warp, SWAPPED || corner.row < p.rows);
    if (!finishes) break;
    if constexpr (HOW == Storing::swapped) {
      store_swapped(p, sums, tile.split, tile.row + first_row, tile.column, tile.phase);
    } else if constexpr (HOW == Storing::pairs) {
      store_pairs(p, sums, tile, corner.row);
    } else if constexpr (HOW == Storing::runs) {
      out.finish(sums, corner);
    } else {
      if (!SPLIT && (HAS_BIAS || HAS_UP_BIAS))
        STORES_PLANES ? add_row_biases(p, sums, corner.row) : add_biases(p, sums, tile.column);
      store_boxes(p, out, sums, tile, corner.row);
    }
  }
  if (!finishes) return;
  if constexpr (HOW == Storing::boxes) out.drain();
  if constexpr (HOW == Storing::runs && Epilogue::SUMS > 0) out.write_sums_before(p.summed_images);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    for (const TensorMap& map : p.maps) prefetch_tensor_map(map);
    Turns::init();
    Share::init();
    if (SHARES_SUMS) TileHalves::init();
    Ring<STAGES>::init(1, 4 * SHARERS * LOADERS);
  }
  if (WEIGHT_FORM == Form::matrix && threadIdx.x == 32 && p.reads_weight_once) prefetch_weights(p);
  CLUSTER > 1 ? cluster_sync() : __syncthreads();
  await_prior_grid();
  release_next_grid();

  if (warp >= 4 * CONSUMERS) {
    set_registers<40>();
    if (threadIdx.x == CONSUMERS * WARPGROUP) produce(p);
    if (warp == 4 * CONSUMERS + 1) attend_roll_call(p);
  } else {
    set_registers<232>();
    consume<STORING>(p, warp);
  }
}
