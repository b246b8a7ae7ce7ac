// A convolution's forward pass or data gradient over flat pixels, by `cp.async` and `mma.sync`.
//
// A block is one warpgroup, or two that split its tile's rows or pixels. Each warp multiplies all
// its warpgroup's rows by every fourth 8 of the pixels. `ldmatrix` takes an address for each pixel,
// so every tap reads the same stage of the source in place.
//
// A *step* is one stage of the weights. Copies run WEIGHT_STAGES - 1 steps ahead of the products,
// and a gather one chunk. Other blocks on the multiprocessor hide a tile's start and its epilogue.
//
// Expects
//   SOURCE_FEEDING, SOURCE_PITCH          see feed.cuh
//   SOURCE_STAGES, WEIGHT_STAGES, RESIDENT_BLOCKS, p.jobs
#include "common/ampere/feed.cuh"
#include "common/ampere/fragments.cuh"
#include "common/flat/tile_store.cuh"
#include "ptx/grid.cuh"

using SourceFeed = Feed<SOURCE_FEEDING, Source, UNITS, STAGE_PIXELS, SOURCE_PITCH>;

constexpr int WEIGHT_UNITS = STAGE_TAPS * UNITS * TILE_ROWS;
using SourceSlot = Slot<SOURCE_STAGES, SourceFeed::BYTES>;
using WeightSlot = Slot<WEIGHT_STAGES, WEIGHT_UNITS * sizeof(Unit), SourceSlot::END>;
constexpr int STAGING_BYTES = Scatter<Target, Stored>::STAGING_BYTES;
static_assert(THREADS / WARPGROUP * STAGING_BYTES <= SHARED_BYTES, "the epilogue must fit");

// Slabs past the target's last row are not multiplied.
constexpr int SLABS = smaller<Index>(4 * ROW_BLOCKS, ceil_div<Index>(Target::folded_channels, 16));
constexpr int STRIPS = WIDTH / 32;

// A place in a job's steps.
struct Step {
  int chunk, group;
  bool starts_chunk;
  u32 taps;  // If MASKED, those of the chunk from `group` on.

  DEVICE Step(const Job& job, int first_chunk) : chunk(first_chunk), starts_chunk(true), taps(1) {
    while (MASKED && chunk < job.end_chunk && (taps = job.taps_of(chunk)) == 0) ++chunk;
    group = lowest_tap();
  }

  DEVICE void advance(const Job& job) {
    taps &= taps - 1;
    group = MASKED ? lowest_tap() : group + 1;
    starts_chunk = false;
    if (MASKED ? taps == 0 : group == TAP_GROUPS) *this = Step(job, chunk + 1);
  }

  DEVICE int lowest_tap() const { return __popc(~taps & (taps - 1)); }
};

// The loads of one job, and where they have got to.
class Loader {
 public:
  DEVICE Loader(const Params& p, const Job& job)
      : p_(p), job_(job), feed_(p, p.source, job.group), step_(job, job.first_chunk) {}

  DEVICE void fetch(int chunk) {
    if (chunk < job_.end_chunk)
      feed_.fetch(first_pixel(), [&](int i) { return unit_of(chunk, i); });
  }

  DEVICE void stash(int chunk, const SourceSlot& slot) const {
    if (chunk < job_.end_chunk) feed_.stash(slot.bytes());
  }

  // Starts the next step's copies, as one group.
  DEVICE void copy() {
    const bool is_wanted = step_.chunk < job_.end_chunk;
    if (TAP_GROUPS == 1 || step_.starts_chunk) copy_source(is_wanted);
    copy_weights(is_wanted);
    step_.advance(job_);
    commit_copies();
  }

 private:
  static DEVICE Group unit_of(int chunk, int i) { return group_of(CHUNKS == 1 ? 0 : chunk, i); }

  DEVICE Index first_pixel() const {
    return KEEPS_PLACES ? job_.first_pixel : opaque(job_.first_pixel);
  }

  DEVICE void copy_source(bool is_wanted) {
    feed_.copy(
        is_wanted, source_.bytes(), first_pixel(), [&](int i) { return unit_of(step_.chunk, i); },
        [&](int i) { return job_.packed_source(p_, step_.chunk) + i * p_.packed_pixels; });
    source_.advance();
  }

  DEVICE void copy_weights(bool is_wanted) {
    const Unit* source = job_.packed_weights(p_, step_.chunk, step_.group) + threadIdx.x;
    Unit* target = reinterpret_cast<Unit*>(weights_.bytes()) + threadIdx.x;
    is_wanted &= SLABS == 4 * ROW_BLOCKS || threadIdx.x % TILE_ROWS < SLABS * 16;
#pragma unroll
    for (int i = 0; i < WEIGHT_UNITS; i += THREADS) {
      const bool is_in_stage = i + THREADS <= WEIGHT_UNITS || i + threadIdx.x < WEIGHT_UNITS;
      copy_unit_if(is_wanted && is_in_stage, target + i, source + i);
    }
    weights_.advance();
  }

  const Params& p_;
  const Job& job_;
  SourceFeed feed_;
  Step step_;
  SourceSlot source_;
  WeightSlot weights_;
};

// One step's products. The copies start behind the first of them, which keeps the tensor cores
// busy.
DEVICE void multiply_step(const Params& p, Sums& sums, Loader& loader, u32 weights, u32 source,
                          int first_pixel, int group) {
  const u32 lane = threadIdx.x % 32;
  weights += (lane / 16 * TILE_ROWS + lane % 16) * sizeof(Unit);
  first_pixel += threadIdx.x % WARPGROUP / 32 * 8 + lane % 8;
#pragma unroll
  for (int n = 0; n < STAGE_TAPS * UNITS; n += 2) {
    const int pixel = first_pixel + stage_shift(p, group, n / UNITS);
    const u32 pixels = source + SourceFeed::offset(n % UNITS + lane / 8 % 2, pixel);
    Fragments<SLABS, STRIPS> fragments;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      fragments.slabs[slab] = load_matrices(weights + (n * TILE_ROWS + slab * 16) * sizeof(Unit));
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip += 2) {
      const u32 own = strip + (strip + 1 < STRIPS ? lane / 16 : 0);
      fragments.pairs[strip / 2] = load_matrices(pixels + own * 32 * SourceFeed::PIXEL_BYTES);
    }
    fragments.multiply(
        [&](int slab, int strip) { return sums[slab / 4] + (strip * 4 + slab % 4) * 4; });
    if (n == 0) loader.copy();
  }
}

DEVICE void multiply_tile(const Params& p, const Job& job, Sums& sums, int row, int pixel) {
  Loader loader(p, job);
  SourceSlot source;
  WeightSlot weights;
  Step step(job, job.first_chunk);
  loader.fetch(step.chunk);
  await_prior_grid();  // For the packed weights.
#pragma unroll 1
  for (int i = 1; i < WEIGHT_STAGES; ++i) loader.copy();
  loader.stash(step.chunk, source);
#pragma unroll 1
  while (step.chunk < job.end_chunk) {
    const int next_chunk = Step(job, step.chunk + 1).chunk;
    loader.fetch(next_chunk);  // Before a barrier, or the compiler sinks it below the products.
#pragma unroll 1
    do {
      await_copies<WEIGHT_STAGES - 2>();
      __syncthreads();
      multiply_step(p, sums, loader, weights.address() + row * sizeof(Unit), source.address(),
                    pixel, TAP_GROUPS == 1 ? 0 : step.group);
      weights.advance();
      step.advance(job);
    } while (!step.starts_chunk);
    source.advance();
    loader.stash(next_chunk, source);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  follow_own_grid();
  release_next_grid();

  // The epilogue takes the place of the rings.
  const int consumer = THREADS == WARPGROUP ? 0 : threadIdx.x / WARPGROUP;
  TileStore<FINISHES_RUNS> out(p, shared_memory() + consumer * STAGING_BYTES, consumer);
  // A block takes several jobs only to gather sums, which then come in fewer parts.
#pragma unroll 1
  for (Index index = blockIdx.x; index < p.jobs; index += gridDim.x) {
    const Job job(p, index);
    out.begin(job);
    Sums sums = {};
    multiply_tile(p, job, sums, out.row, out.pixel);
    __syncthreads();
    out.finish(job, sums);
    if (Epilogue::SUMS == 0) return;
    __syncthreads();
  }
  out.write_sums_before(Epilogue::SUMS > 0 ? p.summed_images : 0);
}
