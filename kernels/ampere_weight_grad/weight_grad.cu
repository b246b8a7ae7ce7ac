// A convolution's weight gradient over flat pixels, by `cp.async` and `mma.sync`.
//
// A block owns one tile, and one split of the pixels. Its warps form a grid, with ROW_WARPS along
// the rows. They all load a ring of stages, STAGES - 1 ahead of the one that they multiply.
//
// Expects
//   ROW_WARPS, STAGES, RESIDENT_BLOCKS
//   SOURCE_PIXELS                         of a stage, with their halo
//   SOURCE_FEEDING, SOURCE_PITCH,         see feed.cuh
//   TARGET_FEEDING, TARGET_PITCH
#include "common/ampere/feed.cuh"
#include "common/ampere/fragments.cuh"
#include "common/flat/filter_tile.cuh"
#include "ptx/grid.cuh"

using SourceFeed = Feed<SOURCE_FEEDING, Source, SOURCE_GROUPS, SOURCE_PIXELS, SOURCE_PITCH>;
using TargetFeed = Feed<TARGET_FEEDING, Target, TARGET_UNITS, PIXELS, TARGET_PITCH, BY_PIXELS>;
using Stage = Slot<STAGES, SourceFeed::BYTES + TargetFeed::BYTES>;

constexpr int SLABS = TILE_ROWS / 16 / ROW_WARPS;
constexpr int STRIPS = WIDTH / 8 / (THREADS / 32 / ROW_WARPS);
using WarpFragments = Fragments<SLABS, STRIPS>;
using Sums = float[SLABS][4 * STRIPS];

// The loads of a block, and where they have got to.
class Loader {
 public:
  DEVICE Loader(const Params& p, const Tile& tile)
      : p_(p),
        tile_(tile),
        source_(p, p.source, tile.group),
        target_(p, p.target, tile.group),
        first_(tile.begin) {}

  DEVICE void fetch() {
    if (first_ >= tile_.end) return;
    source_.fetch(first_, [&](int i) { return tile_.source_group(i); });
    target_.fetch(first_, [&](int i) { return tile_.target_group(i); });
  }

  DEVICE void copy() const {
    const bool is_wanted = first_ < tile_.end;
    source_.copy(
        is_wanted, stage_.bytes(), first_, [&](int i) { return tile_.source_group(i); },
        [&](int i) { return tile_.packed_source(p_, i, first_); });
    target_.copy(
        is_wanted, stage_.bytes() + SourceFeed::BYTES, first_,
        [&](int i) { return tile_.target_group(i); },
        [&](int i) { return tile_.packed_target(p_, i, first_); });
    commit_copies();
  }

  // Ends a stage's loads.
  DEVICE void stash() {
    if (first_ < tile_.end) {
      source_.stash(stage_.bytes());
      target_.stash(stage_.bytes() + SourceFeed::BYTES);
    }
    first_ += PIXELS;
    stage_.advance();
  }

 private:
  const Params& p_;
  const Tile& tile_;
  SourceFeed source_;
  TargetFeed target_;
  Index first_;
  Stage stage_;
};

// Where in a stage a lane starts to read each of its warp's fragments.
class Reader {
 public:
  DEVICE Reader(const Params& p, const Tile& tile, int first_slab, int first_strip) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const Corner corner = tile.corner_of<1>(p, first_slab + slab);
      slabs_[slab] = SourceFeed::offset(corner.line, corner.pixel) + corner.byte;
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip += 2) {
      const u32 own = first_strip + strip + (strip + 1 < STRIPS ? lane / 16 : 0);
      pairs_[strip / 2] = BY_PIXELS ? TargetFeed::offset(lane / 8 % 2, own * 8 + lane % 8)
                                    : TargetFeed::offset(own, lane % 16);
    }
  }

  DEVICE WarpFragments read(const Stage& stage, int pixel) const {
    WarpFragments fragments;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      fragments.slabs[slab] =
          load_rows(stage.bytes() + slabs_[slab] + pixel * SourceFeed::PIXEL_BYTES);
    }
    const u32 target = stage.address() + SourceFeed::BYTES;
#pragma unroll
    for (int pair = 0; pair < WarpFragments::PAIRS; ++pair) {
      fragments.pairs[pair] =
          BY_PIXELS
              ? load_matrices(target + pairs_[pair] + TargetFeed::offset(pixel / 4, 0))
              : load_matrices_transposed(target + pairs_[pair] + pixel * TargetFeed::PIXEL_BYTES);
    }
    return fragments;
  }

 private:
  u32 slabs_[SLABS], pairs_[WarpFragments::PAIRS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const Tile tile(p);
  const int warp = threadIdx.x / 32;
  const int first_slab = warp % ROW_WARPS * SLABS, first_strip = warp / ROW_WARPS * STRIPS;
  const Reader reader(p, tile, first_slab, first_strip);
  Loader loader(p, tile);
  await_prior_grid();
  release_next_grid();

#pragma unroll 1
  for (int i = 1; i < STAGES; ++i) loader.fetch(), loader.copy(), loader.stash();
  Sums sums = {};
  Stage stage;
#pragma unroll 1
  for (Index first = tile.begin; first < tile.end; first += PIXELS, stage.advance()) {
    loader.fetch();  // Before the barrier, or the compiler sinks it below the products.
    await_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel += STEP_PIXELS) {
      reader.read(stage, pixel).multiply([&](int slab, int strip) {
        return sums[slab] + 4 * strip;
      });
      if (pixel == 0) loader.copy();
    }
    loader.stash();
  }
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    tile.store_slab<8 * STRIPS>(p, first_slab + slab, 8 * first_strip, sums[slab]);
  }
}
