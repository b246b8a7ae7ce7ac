// Hopper's barriers in shared memory, and its copy engine.
#include <cstdio>
#include <cstring>
#include <utility>

#include "machine.h"
#include "ptx/tma.cuh"

namespace stand_in {
namespace {

constexpr u32 ROW_BYTES = 128;
constexpr int MAX_RANK = 5;

// What the host puts in a `TensorMap`. Dimensions past its rank have one element.
struct Tiling {
  u64 address;
  u64 strides[MAX_RANK];
  u32 sizes[MAX_RANK];
  u16 box[MAX_RANK];
  u16 rounds_to_tf32, line_step;
  // In im2col mode, for width, height and depth. `box[1]` is then the number of windows.
  u16 spatial_rank;
  short lower[3], upper[3], steps[3];
};

struct Corner {
  int at[MAX_RANK];
};

struct Load {
  Block* block;
  u32 target;
  u32 barrier;
  u32 line_bytes;  // 16 if it is not swizzled.
  std::vector<u8> bytes;
};

std::deque<Load> loads;

Barrier& barrier_at(Block& block, u32 address) {
  if (!block.live_threads) fail("block %u has ended, but its barrier is still used", block.index);
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) {
    fail("block %u has no barrier at offset %u yet", block.index, address - SHARED_START);
  }
  if (block.stores[(address - SHARED_START) / sizeof(Unit)].thread &&
      *reinterpret_cast<u64*>(shared_at(block, address, 8, 8)) != ~0ull) {
    fail("the barrier at offset %u was overwritten", address - SHARED_START);
  }
  return found->second;
}

void update(Barrier& barrier, int arrivals, long bytes) {
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes += bytes;
  if (barrier.missing_arrivals < 0) fail("more arrivals than the barrier's phase expects");
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  wake(barrier.waiting);
}

void start(Load load) {
  barrier_at(*load.block, load.barrier);
  const u32 bytes = load.bytes.size();
  memset(shared_at(*load.block, load.target, bytes, load.line_bytes > 16 ? ROW_BYTES : 16), 0xff,
         bytes);
  loads.push_back(std::move(load));
}

Tiling tiling_of(const TensorMap& map) {
  Tiling tiling;
  memcpy(&tiling, &map, sizeof tiling);
  return tiling;
}

u32 box_bytes(const Tiling& tiling) {
  u32 bytes = tiling.strides[0];
  for (u32 extent : tiling.box) bytes *= extent;
  return bytes;
}

// Visits each element of the box that is inside the tensor, with its offset in the box.
template <class Visit>
void walk(const Tiling& tiling, Corner corner, Use access, Visit visit) {
  const u32 element = tiling.strides[0];
  if (corner.at[0] * long(element) % 16) fail("a box starts at %d, inside a unit", corner.at[0]);
  for (u32 offset = 0, end = box_bytes(tiling); offset < end; offset += element) {
    u64 address = tiling.address;
    bool inside = true;
    for (u32 axis = 0, rest = offset / element; axis < MAX_RANK; rest /= tiling.box[axis++]) {
      const long index =
          long(corner.at[axis]) + rest % tiling.box[axis] * (axis == 1 ? tiling.line_step : 1);
      inside &= index >= 0 && index < tiling.sizes[axis];
      address += index * tiling.strides[axis];
    }
    if (!inside) continue;
    check_global(address, element, access);
    visit(reinterpret_cast<u8*>(address), offset, element);
  }
}

std::vector<u8> read_box(const TensorMap& map, Corner corner) {
  const Tiling tiling = tiling_of(map);
  std::vector<u8> box(box_bytes(tiling));
  walk(tiling, corner, Use::read, [&](const u8* global, u32 offset, u32 bytes) {
    memcpy(&box[offset], global, bytes);
    if (!tiling.rounds_to_tf32) return;
    u32& word = reinterpret_cast<u32&>(box[offset]);
    word = round_to_tf32(word);
  });
  return box;
}

// The corners of successive windows run through the bounding box, and on into the next image.
std::vector<u8> read_windows(const TensorMap& map, Corner corner, Corner tap) {
  Tiling pixel = tiling_of(map);
  const int windows = std::exchange(pixel.box[1], 1), rank = pixel.spatial_rank;
  const auto last = [&](int i) { return int(pixel.sizes[1 + i]) - 1 + pixel.upper[i]; };
  for (int i = 0; i < rank; ++i) {
    const int at = corner.at[1 + i];
    if (at < pixel.lower[i] || at > last(i)) fail("a window starts at %d, outside the box", at);
  }
  TensorMap single;
  memcpy(&single, &pixel, sizeof pixel);
  std::vector<u8> box;
  for (int window = 0; window < windows; ++window) {
    Corner element = corner;
    for (int i = 0; i < rank; ++i) element.at[1 + i] += tap.at[i];
    const std::vector<u8> line = read_box(single, element);
    box.insert(box.end(), line.begin(), line.end());
    int i = 0;
    for (; i < rank && (corner.at[1 + i] += pixel.steps[i]) > last(i); ++i)
      corner.at[1 + i] = pixel.lower[i];
    if (i == rank) ++corner.at[1 + rank];
  }
  return box;
}

void deliver(const Delivery& to, bool to_pair, const TensorMap& map, const std::vector<u8>& box) {
  const u32 line_bytes = tiling_of(map).box[0] * tiling_of(map).strides[0];
  if (!to_pair) return start({self->block, to.target, to.barrier, line_bytes, box});
  if (launch.cluster != 2) fail("a multicast in a cluster of %u", launch.cluster);
  for (Block& block : cluster) start({&block, to.target, to.barrier, line_bytes, box});
}

void start_store(const TensorMap& map, Corner corner, u32 source) {
  const Tiling tiling = tiling_of(map);
  shared_at(*self->block, source, box_bytes(tiling), ROW_BYTES);
  for (int index : corner.at) {
    if (index < 0) fail("a box is stored at the negative index %d", index);
  }
  for (u32 offset = 0; offset < box_bytes(tiling); offset += 16) async_unit(source + offset);
  self->box_stores.push_back([=] {
    walk(tiling, corner, Use::write, [&](u8* global, u32 offset, u32 bytes) {
      memcpy(global, shared_at(*self->block, swizzle(source + offset, ROW_BYTES), bytes, 1), bytes);
    });
  });
}

}  // namespace

void load_box(const Delivery& to, bool to_pair, const TensorMap& map, int x, int y, int z) {
  deliver(to, to_pair, map, read_box(map, {x, y, z}));
}

void load_windows(const Delivery& to, bool to_pair, const TensorMap& map, int channel, int image,
                  const int (&corner)[3], const u16 (&tap)[3]) {
  Corner first = {channel, corner[2], corner[1], corner[0]};
  first.at[1 + tiling_of(map).spatial_rank] = image;
  deliver(to, to_pair, map, read_windows(map, first, {tap[2], tap[1], tap[0]}));
}

void load_patch(const Delivery& to, bool to_pair, const TensorMap& map, int channel, int image,
                const int (&corner)[3]) {
  deliver(to, to_pair, map, read_box(map, {channel, corner[2], corner[1], corner[0], image}));
}

bool deliver_one_load() {
  if (loads.empty()) return false;
  const Load& load = loads.front();
  Barrier& barrier = barrier_at(*load.block, load.barrier);
  for (u32 offset = 0; offset < load.bytes.size(); offset += 16) {
    const u32 address = load.target + offset;
    const u32 target = swizzle(address, load.line_bytes);
    memcpy(shared_at(*load.block, target, 16, 16), &load.bytes[offset], 16);
    load.block->stores[(target - SHARED_START) / sizeof(Unit)] = {};
  }
  update(barrier, 0, -long(load.bytes.size()));
  loads.pop_front();
  return true;
}

void await_box_stores(unsigned pending) {
  for (auto& stores = self->box_stores; stores.size() > pending; stores.pop_front()) stores[0]();
}

void print_barriers() {
  for (const Block& block : cluster) {
    for (const auto& [address, barrier] : block.barriers) {
      if (barrier.waiting.empty()) continue;
      fprintf(stderr,
              "block %u, barrier at offset %u: phase %u lacks %d of %d arrivals and %ld bytes; "
              "%zu threads wait, such as %u\n",
              block.index, address - SHARED_START, barrier.phase, barrier.missing_arrivals,
              barrier.arrivals, barrier.missing_bytes, barrier.waiting.size(),
              barrier.waiting[0]->index);
    }
  }
}

}  // namespace stand_in

using namespace stand_in;

void barrier_init(u32 barrier, u32 arrivals) {
  memset(shared_at(*self->block, barrier, 8, 8), 0xff, 8);
  self->block->barriers[barrier] = {int(arrivals), int(arrivals)};
}

void barrier_arrive(u32 barrier) { update(barrier_at(*self->block, barrier), 1, 0); }

void barrier_arrive_at(u32 barrier, u32 rank) {
  if (rank >= launch.cluster) fail("the cluster has no block %u", rank);
  update(barrier_at(cluster[rank], barrier), 1, 0);
}

void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  update(barrier_at(*self->block, barrier), 1, bytes);
}

void send_floats(u32 target, const float* four, u32 barrier, u32 rank) {
  if (rank >= launch.cluster) fail("the cluster has no block %u", rank);
  const u8* first = reinterpret_cast<const u8*>(four);
  start({&cluster[rank], target, barrier, 16, {first, first + 16}});
}

void barrier_wait(u32 address, u32 parity) {
  if (parity > 1) fail("%u is no parity", parity);
  Barrier& barrier = barrier_at(*self->block, address);
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(self);
    sleep_on("a barrier's phase");
  }
}

void load_bulk(u32 target, const void* source, u32 bytes, u32 barrier) {
  if (u64(source) % 16 || bytes % 16) fail("a bulk copy of %u bytes from %p", bytes, source);
  check_global(u64(source), bytes, Use::read);
  const u8* first = static_cast<const u8*>(source);
  start({self->block, target, barrier, 16, {first, first + bytes}});
}

void store_box(const TensorMap& map, int x, int y, u32 source, bool) {
  start_store(map, {x, y}, source);
}

void store_box(const TensorMap& map, int x, int y, int z, u32 source, bool) {
  start_store(map, {x, y, z}, source);
}

void store_bulk(void* target, u32 source, u32 bytes) {
  if (u64(target) % 16 || bytes % 16) fail("a bulk store of %u bytes to %p", bytes, target);
  self->box_stores.push_back([=] {
    check_global(u64(target), bytes, Use::write);
    for (u32 byte = 0; byte < bytes; byte += sizeof(Unit)) {
      memcpy(static_cast<u8*>(target) + byte, async_unit(source + byte), sizeof(Unit));
    }
  });
}
