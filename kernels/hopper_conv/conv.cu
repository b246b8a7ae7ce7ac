// A convolution's forward pass or data gradient over flat pixels, by `wgmma`.
//
// Every tap reads the same stage of the source: see stages.cuh. The weights come through a ring of
// their own, or stay if RESIDENT.
//
// Blocks are persistent. Two consumer warpgroups split a tile's rows or its pixels, or take tiles
// in turns. In each of TEAMS producer warpgroups, three warps gather every TEAMS-th stage. With no
// teams, the copy engine brings the source.
//
// Expects
//   SOURCE_STAGES, WEIGHT_STAGES, RESIDENT, TEAMS, CONSUMER_REGISTERS, PRODUCER_REGISTERS
//   HAS_PROLOGUE, PrologueSteps           applied by the gathers
#include "common/hopper/share.cuh"
#include "hopper_conv/stages.cuh"

constexpr bool ALTERNATE = SHARING == Sharing::turns;
constexpr int TEAM_THREADS = 96;
constexpr int SOURCE_AT = WEIGHT_STAGES * WEIGHT_BYTES;
constexpr int STAGING_AT = SOURCE_AT + SOURCE_STAGES * SOURCE_BYTES;
constexpr int STAGING_BYTES = Scatter<Target, Stored>::STAGING_BYTES;
static_assert(STAGING_AT + 2 * STAGING_BYTES + BARRIER_BYTES <= SHARED_BYTES, "the rings must fit");

using SourceRing = Ring<SOURCE_STAGES>;
using WeightRing = Ring<WEIGHT_STAGES, SourceRing::END>;

DEVICE u32 address_of(const SourceRing& ring) {
  return shared_address(shared_memory()) + SOURCE_AT + ring.stage * SOURCE_BYTES;
}

DEVICE u32 address_of(const WeightRing& ring) {
  return shared_address(shared_memory()) + ring.stage * WEIGHT_BYTES;
}

DEVICE void load_weights(const Params& p) {
  await_prior_grid();
  WeightRing ring;
  for (Share share(p); share.has_item(p); share.advance(p)) {
    const Job job(p, share.item);
    job.for_each_chunk([&](int chunk) {
      job.for_each_tap_group(chunk, [&](int taps) {
        ring.await_empty();
        load_weight_stage(p, job, chunk, taps, address_of(ring), ring.full());
        ring.advance();
      });
    });
    if (RESIDENT) break;
  }
}

DEVICE void load_source(const Params& p) {
  if (!MAPS_SOURCE) await_prior_grid();
  SourceRing ring;
  for (Share share(p); share.has_item(p); share.advance(p)) {
    const Job job(p, share.item);
    job.for_each_chunk([&](int chunk) {
      ring.await_empty();
      load_source_stage(p, job, chunk, address_of(ring), ring.full());
      ring.advance();
    });
  }
}

DEVICE void gather_source(const Params& p, int team) {
  SourceRing ring;
  int owner = 0;
  for (Share share(p); share.has_item(p); share.advance(p)) {
    const Job job(p, share.item);
    job.for_each_chunk([&](int chunk) {
      if (TEAMS == 1 || owner == team) {
        Gather<Source, UNITS, STAGE_PIXELS, TEAM_THREADS> gather(threadIdx.x % WARPGROUP);
        const Index first_pixel = KEEPS_PLACES ? job.first_pixel : opaque(job.first_pixel);
        const auto unit_of = [&](int unit) { return group_of(CHUNKS == 1 ? 0 : chunk, unit); };
        gather.fetch(p, p.source, job.group, first_pixel, unit_of);
#if HAS_PROLOGUE
        gather.apply<Fusion<PrologueSteps>>(p, p.source, job.group, first_pixel, unit_of);
#endif
        ring.await_empty();
        gather.stash(
            reinterpret_cast<Unit*>(shared_memory() + SOURCE_AT + ring.stage * SOURCE_BYTES),
            SOURCE_PITCH);
        publish(ring.full());
      }
      ring.advance();
      owner ^= 1;
    });
  }
}

DEVICE void multiply_taps(const Params& p, Sums& sums, const Factors& factors, int group) {
  wgmma_begin();
#pragma unroll
  for (int tap = 0; tap < STAGE_TAPS; ++tap) {
    const int shift = stage_shift(p, group, tap);
#pragma unroll
    for (int unit = 0; unit < UNITS; unit += 2) {
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) {
        wgmma<Factor, WEIGHTS_TRANSPOSED, false>(sums[block], factors.weights(tap, unit, block),
                                                 factors.source(shift, unit));
      }
    }
  }
  wgmma_commit();
}

DEVICE void consume(const Params& p, int consumer) {
  TileStore<FINISHES_RUNS> out(p, shared_memory() + STAGING_AT + consumer * STAGING_BYTES,
                               consumer);
  SourceRing source;
  WeightRing weights;
  Turns turns(consumer);
  int owner = 0;
  for (Share share(p); share.has_item(p); share.advance(p), owner ^= 1) {
    const Job job(p, share.item);
    if (ALTERNATE && owner != consumer) {
      job.for_each_chunk([&](int chunk) {
        source.advance();
        weights.skip(MASKED ? __popc(job.taps_of(chunk)) : TAP_GROUPS);
      });
      continue;
    }
    if (RESIDENT) weights = {};
    out.begin(job);
    const int pixel = out.pixel + skipped_pixels(p, job);
    Sums sums = {};
    pin_registers(sums);
    if (ALTERNATE) turns.await();
    // A stage is handed back once the batch after its last has been issued.
    Release<> used_source, used_weights;
    // In a ring of odd length a team sees only every other lap of a stage, so stages must come back
    // in order: this consumer's first after the other's last.
    bool is_in_order = !(ALTERNATE && TEAMS == 2 && SOURCE_STAGES % 2 == 1);
    job.for_each_chunk([&](int chunk) {
      source.await_full();
      job.for_each_tap_group(chunk, [&](int group) {
        weights.await_full();
        multiply_taps(p, sums, Factors(address_of(weights), out.row, address_of(source), pixel),
                      group);
        wgmma_wait<1>();
        used_source.settle();
        used_weights.settle();
        if (!RESIDENT) used_weights = {weights.empty()};
        weights.advance();
      });
      if (!is_in_order) source.await_prior_empty();
      is_in_order = true;
      used_source = {source.empty()};
      source.advance();
    });
    if (ALTERNATE) turns.pass();
    wgmma_wait<0>();
    pin_registers(sums);
    used_source.settle();
    used_weights.settle();
    out.finish(job, sums);
  }
  if (OVERLAP > 0) await_box_stores<0>();  // Shared memory must outlast them.
  if (Epilogue::SUMS > 0) out.write_sums_before(p.summed_images);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    constexpr int READERS = ALTERNATE ? 4 : 8;
    prefetch_maps(p);
    Turns::init();
    Share::init();
    SourceRing::init(TEAMS == 0 ? 1 : TEAM_THREADS, READERS);
    WeightRing::init(1, READERS);
  }
  __syncthreads();
  MAPS_WEIGHTS ? await_prior_grid() : follow_own_grid();
  release_next_grid();

  if (warp < 8) {
    set_registers<CONSUMER_REGISTERS>();
    if (TEAMS == 1 && warp == 7)
      attend_roll_call(p);  // No warp is spare, but this one has to wait.
    consume(p, warp / 4);
  } else {
    set_registers<PRODUCER_REGISTERS>();
    if (warp == 11) {
      if (threadIdx.x % 32 == 0) load_weights(p);
    } else if (TEAMS != 1 && warp == (TEAMS == 0 ? 9 : 15)) {
      attend_roll_call(p);
    } else if constexpr (TEAMS == 0) {
      if (MAPS_SOURCE ? warp == 8 : threadIdx.x == 8 * 32) load_source(p);
    } else {
      gather_source(p, warp / 4 - 2);
    }
  }
}
