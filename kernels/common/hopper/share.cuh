// A persistent cluster's share of a launch's items, on a GPU that other kernels may partly hold.
//
// Cluster c of n takes items c, c + n, and so on. One that finds its multiprocessor held starts
// only when another ends, which would double the launch's time. So block 0 calls the roll while the
// first `sure_items` run, and those that answer divide the rest. If all answer, nothing changes.
//
//   seat 0   | sure |  item  |  item  |  item  |  item  |
//   seat 1   | sure |  item  |  item  |  item  |  item  |
//   seat 2   | sure |  item  |  item  |  ends early, and leaves its multiprocessor to
//   absent                              | sure |
//
// Clusters and items are dealt out to `teams` in turn, and an item stays in its team.
//
// Expects
//   p.items, p.sure_items, p.teams        all are sure if there is no roll call
//   p.roll                                uninitialised workspace
//   p.spared_rounds                       the items by which a cluster ends early
//   p.quorum                              with fewer present, a team keeps its usual shares
#pragma once

#include "common/hopper/marks.cuh"
#include "common/hopper/pipeline.cuh"
#include "ptx/grid.cuh"

constexpr int ROLL_WORDS = 5;
// Each takes a trip to L2. Together they outlast the start of a block that was merely last in line.
// With more, the verdict comes late in a kernel that keeps memory busy.
constexpr int ROLL_CALLS = 4;

struct Roll {
  u32 present[8];  // A bit for each cluster.
  struct {
    u64 answer, verdict;
  } blocks[ROLL_WORDS * 32];
};

// After the sure items, a round has `early_seats` items, and from `spared_rounds` on, `seats`.
struct alignas(4) Seating {
  u8 seat, early_seats, seats;
};

DEVICE int own_cluster() { return blockIdx.x / CLUSTER; }
DEVICE int cluster_count() { return gridDim.x / CLUSTER; }
DEVICE u32 seating_barrier() { return barrier_address(RING_BARRIERS); }

DEVICE Seating* seating_word() {
  return reinterpret_cast<Seating*>(shared_memory() + SHARED_BYTES) - 1;
}

class Share {
 public:
  Index item = own_cluster();

  // By one thread, before the block synchronises.
  static DEVICE void init() { barrier_init(seating_barrier(), 1); }

  DEVICE explicit Share(const Params& p) : end_(p.sure_items) {}

  DEVICE bool has_item(const Params& p) const { return item < p.items; }

  DEVICE void advance(const Params& p) {
    item += step_;
    if (item < end_ || end_ >= p.items) return;
    barrier_wait(seating_barrier(), 0);
    const auto [seat, early_seats, seats] = load<Seating>(seating_word());
    const Index early_end = p.sure_items + p.spared_rounds * early_seats;
    if (end_ == p.sure_items) {
      item = seat + (seat < early_seats ? p.sure_items : seat < seats ? early_end : p.items);
    }
    step_ = item < early_end ? early_seats : seats;
    end_ = item < early_end ? early_end : p.items;
  }

 private:
  Index step_ = cluster_count(), end_;
};

DEVICE void call_roll(Roll& roll) {
  const int lane = threadIdx.x % 32;
  bool is_here[ROLL_WORDS], are_all_here = false;
#pragma unroll 1
  for (int call = 0; call < ROLL_CALLS && !are_all_here; ++call) {
    u64 answers[ROLL_WORDS];
#pragma unroll
    for (int word = 0; word < ROLL_WORDS; ++word) {
      const int cluster = smaller(word * 32 + lane, cluster_count() - 1);
      answers[word] = load_relaxed(&roll.blocks[cluster * CLUSTER].answer);
    }
    are_all_here = true;
#pragma unroll
    for (int word = 0; word < ROLL_WORDS; ++word) {
      are_all_here &= is_here[word] = answers[word] == HERE;
    }
    are_all_here = __all_sync(~0u, are_all_here);
  }
  if (!are_all_here) {
#pragma unroll
    for (int word = 0; word < ROLL_WORDS; ++word) {
      const u32 present = __ballot_sync(~0u, is_here[word] && word * 32 + lane < cluster_count());
      if (lane == 0) roll.present[word] = present;
    }
    __syncwarp();
    __threadfence();
  }
  for (int block = lane; block < gridDim.x; block += 32) {
    store_relaxed(&roll.blocks[block].verdict, are_all_here ? ALL_HERE : SOME_ABSENT);
  }
}

DEVICE Seating usual_seating() {
  return {u8(own_cluster()), u8(cluster_count()), u8(cluster_count())};
}

// As many clusters end early as are absent.
DEVICE Seating seating_among(const Params& p, const Roll& roll) {
  const int teams = p.teams, team = own_cluster() % teams;
  int present = 0, rank = 0;
#pragma unroll 1
  for (int word = 0; word < ROLL_WORDS; ++word) {
    const int cluster = word * 32 + threadIdx.x % 32;
    const bool counts = cluster % teams == team && roll.present[word] >> cluster % 32 & 1;
    present += __popc(__ballot_sync(~0u, counts));
    rank += __popc(__ballot_sync(~0u, counts && cluster < own_cluster()));
  }
  if (present < p.quorum) return usual_seating();
  if (!(roll.present[own_cluster() / 32] >> own_cluster() % 32 & 1)) rank = present;
  const int leaving = smaller(cluster_count() / teams - present, present - 1);
  return {u8(rank * teams + team), u8((present - leaving) * teams), u8(present * teams)};
}

// By one whole warp of each block, as soon as it may touch the workspace. Blocks start in order, so
// no block waits for one that cannot start.
DEVICE void attend_roll_call(const Params& p) {
  if (p.sure_items >= p.items) return;
  Roll& roll = *static_cast<Roll*>(p.roll);
  auto& own = roll.blocks[blockIdx.x];
  const bool speaks = threadIdx.x % 32 == 0;
  if (speaks) store_relaxed(&own.answer, HERE);
  await_prior_grid();
  if (blockIdx.x == 0) call_roll(roll);
  __syncwarp();
  u64 verdict = 0;
  if (speaks) {
    while (verdict != ALL_HERE && verdict != SOME_ABSENT) verdict = load_relaxed(&own.verdict);
    own = {};  // The next launch may be given the same memory.
  }
  Seating seating = usual_seating();
  if (__any_sync(~0u, verdict == SOME_ABSENT)) {
    __threadfence();
    __syncwarp();
    seating = seating_among(p, roll);
  }
  if (speaks) store(seating_word(), seating), barrier_arrive(seating_barrier());
}
