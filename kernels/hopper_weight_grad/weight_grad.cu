// A convolution's weight gradient over flat pixels, by `wgmma`.
//
// A block owns one tile, and one split of the pixels. Each consumer warpgroup reads its ROW_BLOCKS
// blocks of rows into registers, which lets every row have its own shift; the target is `wgmma`'s
// shared operand. TEAMS producer warpgroups gather both in turns. With no teams, pack_pixels.cu
// has gathered them, and they come by bulk copy. If the filter's lines then lie far apart, a stage
// holds one of BANDS runs of pixels for each, instead of all that lies between.
//
// Expects
//   CONSUMERS, ROW_BLOCKS, STAGES, TEAMS, CONSUMER_REGISTERS, PRODUCER_REGISTERS
//   BANDS, SOURCE_PIXELS                  the source's runs of pixels, and their length
//   SOURCE_PITCH, TARGET_PITCH            the units between a stage's lines
#include "common/flat/filter_tile.cuh"
#include "common/hopper/share.cuh"
#include "ptx/tma.cuh"

constexpr int TARGET_AT = SOURCE_GROUPS * BANDS * SOURCE_PITCH;
constexpr int STAGE_UNITS = TARGET_AT + TARGET_LINES * TARGET_PITCH;
static_assert(STAGES * STAGE_UNITS * sizeof(Unit) + BARRIER_BYTES <= SHARED_BYTES,
              "the ring must fit");
static_assert(PIXELS / STEP_PIXELS % 2 == 0, "steps alternate between two sets of registers");

using Stages = Ring<STAGES>;

DEVICE Unit* stage_of(const Stages& ring) {
  return reinterpret_cast<Unit*>(shared_memory()) + ring.stage * STAGE_UNITS;
}

// The splits take stages in turns, from the last: a data gradient may have left those in L2.
DEVICE Index first_pixel_of(const Params& p, const Share& share) {
  constexpr u32 TILES = Params::row_tiles * Params::column_tiles * Params::groups;
  return (p.items - 1 - share.item) / TILES * PIXELS;
}

DEVICE void gather_stages(const Params& p, const Tile& tile, int team) {
  Stages ring;
  ring.skip(team);
  int turn = team;
#pragma unroll 1
  for (Share share(p); share.has_item(p); share.advance(p), --turn) {
    if (TEAMS > 1 && turn > 0) continue;
    turn = TEAMS;
    const Index first = first_pixel_of(p, share);
    Gather<Source, SOURCE_GROUPS, SOURCE_PIXELS, WARPGROUP> source(threadIdx.x % WARPGROUP);
    Gather<Target, TARGET_UNITS, PIXELS, WARPGROUP> target(threadIdx.x % WARPGROUP);
    source.fetch(p, p.source, tile.group, first, [&](int i) { return tile.source_group(i); });
    target.fetch(p, p.target, tile.group, first, [&](int i) { return tile.target_group(i); });
    ring.await_empty();
    source.stash(stage_of(ring), SOURCE_PITCH);
    if constexpr (BY_PIXELS) {
      target.stash_by_pixels(stage_of(ring) + TARGET_AT, TARGET_PITCH);
    } else {
      target.stash(stage_of(ring) + TARGET_AT, TARGET_PITCH);
    }
    fence_async_reads();
    barrier_arrive(ring.full());
    ring.skip(TEAMS);
  }
}

// The lanes of one warp each copy some of a stage's lines.
DEVICE void load_stages(const Params& p, const Tile& tile) {
  constexpr int SOURCE_BYTES = SOURCE_PIXELS * sizeof(Unit);
  constexpr int TARGET_BYTES = (BY_PIXELS ? WIDTH : PIXELS) * sizeof(Unit);
  const int lane = threadIdx.x % 32;
  Stages ring;
  for (Share share(p); share.has_item(p); share.advance(p), ring.advance()) {
    const Index first = first_pixel_of(p, share);
    ring.await_empty();
    if (lane == 0) {
      barrier_arrive_expecting(ring.full(),
                               SOURCE_GROUPS * BANDS * SOURCE_BYTES + TARGET_LINES * TARGET_BYTES);
    }
    __syncwarp();
    for (int i = lane; i < SOURCE_GROUPS * BANDS; i += 32) {
      const Index band =
          i % BANDS / p.taps(1) * p.tap_shift(0) + i % BANDS % p.taps(1) * p.tap_shift(1);
      load_bulk(shared_address(stage_of(ring) + i * SOURCE_PITCH),
                tile.packed_source(p, i / BANDS, first + band), SOURCE_BYTES, ring.full());
    }
    for (int i = lane; i < TARGET_LINES; i += 32) {
      load_bulk(shared_address(stage_of(ring) + TARGET_AT + i * TARGET_PITCH),
                tile.packed_target(p, i, first), TARGET_BYTES, ring.full());
    }
  }
}

using Sums = float[ROW_BLOCKS][WIDTH / 2];

DEVICE void consume(const Params& p, const Tile& tile, int consumer) {
  const auto slab_of = [&](int block) {
    return (consumer * ROW_BLOCKS + block) * 4 + threadIdx.x % WARPGROUP / 32;
  };
  int offsets[ROW_BLOCKS];
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    const Corner corner = tile.corner_of<BANDS>(p, slab_of(block));
    offsets[block] = (corner.line * SOURCE_PITCH + corner.pixel) * sizeof(Unit) + corner.byte;
  }
  Sums sums = {};
  pin_registers(sums);
  Unit fragments[2][ROW_BLOCKS];
  Stages ring;
  u32 used = 0;  // The barrier of a stage that is still to be handed back.
#pragma unroll 1
  for (Share share(p); share.has_item(p); share.advance(p), ring.advance()) {
    const u8* source = reinterpret_cast<const u8*>(stage_of(ring));
    const u32 target = shared_address(stage_of(ring) + TARGET_AT);
    const auto b = BY_PIXELS ? Descriptor::of(target, TARGET_PITCH * sizeof(Unit), 128)
                             : Descriptor::of(target, 128, TARGET_PITCH * sizeof(Unit));
    ring.await_full();
#pragma unroll
    for (int step = 0; step < PIXELS / STEP_PIXELS; ++step) {
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        fragments[step % 2][block] =
            load_rows(source + offsets[block] + step * STEP_PIXELS * sizeof(Unit));
      }
      wgmma_begin();
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        wgmma<Factor, !BY_PIXELS>(sums[block], fragments[step % 2][block],
                                  b.at(step * (BY_PIXELS ? 2 * TARGET_PITCH : STEP_PIXELS)));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step == 0 && used != 0) barrier_arrive(used);
    }
    used = ring.empty();
  }
  wgmma_wait<0>();
  pin_registers(sums);
#pragma unroll
  for (int block = 0; block < ROW_BLOCKS; ++block) {
    tile.store_slab<WIDTH>(p, slab_of(block), 0, sums[block]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int warp = uniform_warp_index();
  // Threads on both sides touch the stages themselves, so each arrives for itself.
  if (threadIdx.x == 0) {
    Share::init();
    Stages::init(TEAMS == 0 ? 1 : WARPGROUP, CONSUMERS * WARPGROUP);
  }
  __syncthreads();
  await_prior_grid();
  release_next_grid();

  if (warp < 4 * CONSUMERS) {
    set_registers<CONSUMER_REGISTERS>();
    if (TEAMS > 0 && warp == 0) attend_roll_call(p);  // No warp is spare, but this one has to wait.
    consume(p, Tile(p), warp / 4);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    if constexpr (TEAMS > 0) {
      gather_stages(p, Tile(p), warp / 4 - CONSUMERS);
    } else if (warp == 4 * CONSUMERS) {
      load_stages(p, Tile(p));
    } else if (warp == 4 * CONSUMERS + 1) {
      attend_roll_call(p);
    }
  }
}
