// Fibers, their scheduler, and the ways in which threads wait for each other.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>

#include "machine.h"

Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in {

Launch launch;
std::vector<Block> cluster;
Thread* self;

namespace {

constexpr unsigned MAX_THREADS = 8 * 1024;
constexpr unsigned MOST_POLLS = 1000;
constexpr size_t STACK_BYTES = 256 * 1024 + 320;  // Odd, so that stacks use different cache sets.

// Lane masks.
struct Warp {
  u32 ready, live, converging;
};

Thread threads[MAX_THREADS];
unsigned fibers;
std::vector<Warp> warps;
unsigned running_warp;
jmp_buf scheduler;
Gate cluster_gate;
std::vector<Thread*> polling;
bool deadlocked;

Warp& warp_of(const Thread* thread) { return warps[(thread - threads) / WARP]; }
u32 lane_bit(const Thread* thread) { return 1u << thread->index % WARP; }

[[noreturn]] void enter(Thread* thread) {
  self = thread;
  threadIdx.x = thread->index;
  blockIdx.x = thread->block->index;
  _longjmp(thread->context, 1);
}

[[noreturn]] void enter_next_lane() {
  u32& ready = warps[running_warp].ready;
  if (!ready) _longjmp(scheduler, 1);
  const unsigned lane = __builtin_ctz(ready);
  ready &= ready - 1;
  enter(&threads[running_warp * WARP + lane]);
}

[[gnu::noinline]] void yield() {
  if (!_setjmp(self->context)) enter_next_lane();
}

void open(Gate& gate) {
  ++gate.openings;
  wake(gate.waiting);
}

unsigned live_in_cluster() {
  unsigned live = 0;
  for (const Block& block : cluster) live += block.live_threads;
  return live;
}

// Those that wait for all threads do not wait for one that has ended.
void end_thread() {
  if (!self->box_stores.empty()) fail("the thread ends before its box stores have been read");
  for (const auto& batch : self->batches) {
    if (!batch.empty()) fail("the thread ends with a wgmma in flight");
  }
  self->ended = true;
  Warp& warp = warp_of(self);
  warp.live &= ~lane_bit(self);
  warp.ready |= warp.converging;
  Block& block = *self->block;
  if (--block.live_threads == block.named_gates[0].waiting.size()) open(block.named_gates[0]);
  if (live_in_cluster() == cluster_gate.waiting.size()) open(cluster_gate);
}

void fiber_main() {
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
  for (;;) {
    launch.entry(launch.parameters);
    end_thread();
    yield();
  }
}

// `ucontext` only makes the stack: its switch costs a system call, and `_longjmp` does not.
[[gnu::noinline]] void start_fiber(Thread* thread) {
  static auto* stacks =
      static_cast<u8*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + (thread - threads) * STACK_BYTES, 0, STACK_BYTES};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  self = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void run_warp(unsigned warp) {
  running_warp = warp;
  if (!_setjmp(scheduler)) enter_next_lane();
  self = nullptr;
}

[[gnu::noinline]] void show_position_of(Thread* thread) {
  if (!_setjmp(scheduler)) enter(thread);
}

[[noreturn]] void report_deadlock() {
  deadlocked = true;
  for (Block& block : cluster) {
    for (unsigned first = 0, end; first < launch.threads; first = end) {
      const auto state = [&](unsigned i) {
        return block.threads[i].ended ? nullptr : block.threads[i].waits_for;
      };
      for (end = first; end < launch.threads && state(end) == state(first);) ++end;
      if (!state(first)) continue;
      fprintf(stderr, "block %u, threads %u to %u wait for %s\n", block.index, first, end - 1,
              state(first));
      show_position_of(&block.threads[first]);
    }
  }
  print_barriers();
  self = nullptr;
  fail("deadlock");
}

void start_cluster(unsigned first_block) {
  cluster.assign(launch.cluster, {});
  warps.assign(launch.cluster * launch.threads / WARP, {~0u, ~0u, 0});
  if (const u32 lanes = (1u << launch.threads % WARP) - 1) warps.push_back({lanes, lanes, 0});
  for (unsigned rank = 0; rank < launch.cluster; ++rank) {
    Block& block = cluster[rank];
    block.index = first_block + rank;
    block.rank = rank;
    block.live_threads = launch.threads;
    block.threads = &threads[rank * launch.threads];
    block.shared = map_shared(rank);
    block.stores.resize(launch.shared_bytes / sizeof(Unit) + 1);
    memset(block.shared, 0xff, launch.shared_bytes);
    for (unsigned i = 0; i < launch.threads; ++i) {
      Thread& thread = block.threads[i];
      thread.block = &block;
      thread.index = i;
      thread.ended = thread.began_wgmma = false;
      thread.awaited_prior_grid = thread.follows_own_grid = false;
      thread.batches.clear();
    }
  }
}

// Clusters take turns in favouring their first and their last warps.
void run_cluster(bool last_first) {
  for (unsigned polls = 0;;) {
    unsigned i = 0;
    const auto nth = [&] { return last_first ? warps.size() - 1 - i : i; };
    while (i < warps.size() && !warps[nth()].ready) ++i;
    if (i < warps.size()) {
      run_warp(nth());
    } else if (!deliver_one_load()) {
      if (polling.empty() || ++polls == MOST_POLLS) break;
      wake(polling);
    }
  }
  if (live_in_cluster()) report_deadlock();
}

struct Exchange {
  u64 given, taken;
  unsigned source;
};

Exchange& exchange_of(Thread& thread) { return *static_cast<Exchange*>(thread.operands); }

}  // namespace

void run_launch() {
  if (launch.threads % WARP && launch.cluster > 1) fail("a cluster's blocks must be whole warps");
  blockDim.x = launch.threads;
  gridDim.x = launch.blocks;
  while (fibers < launch.cluster * launch.threads) start_fiber(&threads[fibers++]);
  for (unsigned block = 0; block < launch.blocks; block += launch.cluster) {
    start_cluster(block);
    run_cluster(block / launch.cluster % 2);
  }
  end_launch();
}

void sleep_on(const char* what) {
  self->waits_for = what;
  yield();
  if (deadlocked) {
    print_position();
    _longjmp(scheduler, 1);
  }
}

void let_other_warps_run() {
  polling.push_back(self);
  sleep_on("a word of global memory");
}

void wake(std::vector<Thread*>& sleepers) {
  for (Thread* thread : sleepers) warp_of(thread).ready |= lane_bit(thread);
  sleepers.clear();
}

bool pass(Gate& gate, unsigned count, const char* what) {
  if (gate.waiting.size() + 1 == count) {
    open(gate);
    return true;
  }
  gate.waiting.push_back(self);
  for (const u64 openings = gate.openings; gate.openings == openings;) sleep_on(what);
  return false;
}

Thread* converge(const char* instruction, void* operands, unsigned mask) {
  if (!(mask & lane_bit(self))) fail("%s: the mask %08x leaves this lane out", instruction, mask);
  Warp& warp = warp_of(self);
  Thread* lanes = self - self->index % WARP;
  self->instruction = instruction;
  self->operands = operands;
  warp.converging |= lane_bit(self);
  while (warp.converging & lane_bit(self)) {
    const u32 expected = mask & warp.live;
    bool complete = !(expected & ~warp.converging);
    for (unsigned lane = 0; complete && lane < WARP; ++lane) {
      complete = !(expected >> lane & 1) || lanes[lane].instruction == instruction;
    }
    if (complete) {
      warp.converging &= ~expected;
      warp.ready |= expected & ~lane_bit(self);
      return lanes;
    }
    sleep_on(instruction);
  }
  return nullptr;
}

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source) {
  Exchange exchange{value, 0, source};
  if (Thread* lanes = converge("a shuffle", &exchange, mask)) {
    const u32 present = mask & warp_of(self).live;
    for (unsigned lane = 0; lane < WARP; ++lane) {
      if (!(present >> lane & 1)) continue;
      Exchange& own = exchange_of(lanes[lane]);
      own.taken = present >> own.source & 1 ? exchange_of(lanes[own.source]).given : ~0ull;
    }
  }
  return exchange.taken;
}

void named_barrier(u32 name, u32 count) {
  if (name >= 16 || count % WARP) fail("no barrier %u for %u threads", name, count);
  pass(self->block->named_gates[name], count, "a named barrier");
}

}  // namespace stand_in

using namespace stand_in;

void __syncthreads() {
  pass(self->block->named_gates[0], self->block->live_threads, "__syncthreads");
}

void cluster_sync() { pass(cluster_gate, live_in_cluster(), "cluster_sync"); }

void __syncwarp(unsigned mask) { converge("__syncwarp", nullptr, mask); }

unsigned __ballot_sync(unsigned mask, bool vote) {
  Exchange exchange{vote, 0, 0};
  if (Thread* lanes = converge("a vote", &exchange, mask)) {
    const u32 present = mask & warp_of(self).live;
    u32 votes = 0;
    for (unsigned lane = 0; lane < WARP; ++lane) {
      if (present >> lane & 1) votes |= exchange_of(lanes[lane]).given << lane;
    }
    for (unsigned lane = 0; lane < WARP; ++lane) {
      if (present >> lane & 1) exchange_of(lanes[lane]).taken = votes;
    }
  }
  return exchange.taken;
}
