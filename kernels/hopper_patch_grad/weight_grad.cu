// The weight gradient of a channels-last convolution of stride 1, in a 16-bit type:
//
//   partials[split][filter / 8][row][filter % 8], with rows as in common/flat/filter_rows.cuh
//
// A block owns TILE_CHANNELS channels by TILE_FILTERS filters at every tap, for one split of the
// pixels. A stage is a *patch* of both tensors, which TMA loads once, as a swizzled line for each
// pixel. The input's has a halo below it, and the gradient's one to its right.
//
// `wgmma` takes any distance between a factor's panels, even one that makes them overlap:
//
//                 panels                           one panel further
//   input         64 / TILE_CHANNELS, as rows      a row of the filter: down the patch
//   gradient      p.filter(2), as columns          a tap back along that row: across the patch
//
// So one instruction serves whole rows of the filter, and each consumer has its own. Its depth is
// 8 pixels of two rows of the patch.
//
// Expects
//   TILE_CHANNELS, TILE_FILTERS, PATCH_WIDTH, PATCH_HEIGHT, STAGES
//   INPUT_HEIGHT, GRADIENT_WIDTH          with the halos
//   GRADIENT_AT, STAGE_BYTES              a stage's layout
//   p.filter, p.dilation, p.padding, p.plane_stride, p.patches, p.maps, p.partials
//   p.channels, p.filters, p.groups       of a merged group, and how many there are
//   MERGED                                the groups that run as one
//   p.channel_tiles, p.filter_tiles, p.row_tiles
#include "common/hopper/share.cuh"
#include "ptx/tma.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1;
constexpr int STACKED_ROWS = 64 / TILE_CHANNELS, ROW_TAPS = Params::filter(2);
constexpr int INPUT_LINE = TILE_CHANNELS * sizeof(Element), INPUT_ROW = PATCH_WIDTH * INPUT_LINE;
constexpr int GRADIENT_LINE = TILE_FILTERS * sizeof(Element);
constexpr int GRADIENT_ROW = GRADIENT_WIDTH * GRADIENT_LINE;
constexpr u32 TILES = Params::filter_tiles * Params::channel_tiles * Params::row_tiles *
                      Params::filter(0) * Params::groups;
static_assert(STAGES * STAGE_BYTES + BARRIER_BYTES <= SHARED_BYTES, "the ring must fit");

using Stages = Ring<STAGES>;
using Sums = float[1][ROW_TAPS * TILE_FILTERS / 2];

DEVICE u32 address_of(const Stages& ring) {
  return shared_address(shared_memory()) + ring.stage * STAGE_BYTES;
}

// Its first filter and channel, and its first row and its plane of the filter.
struct Tile {
  int filter, channel, row, plane, group;
  Index split = blockIdx.x;

  DEVICE explicit Tile(const Params& p) {
    filter = take_digit(split, p.filter_tiles) * TILE_FILTERS;
    channel = take_digit(split, p.channel_tiles) * TILE_CHANNELS;
    row = take_digit(split, p.row_tiles) * CONSUMERS * STACKED_ROWS;
    plane = take_digit(split, p.filter(0));
    group = take_digit(split, p.groups);
  }
};

// Patches cover the input's columns, and the gradient's rows and planes. The splits take them in
// turns, from the last: a data gradient may have left those in L2.
DEVICE void produce(const Params& p, const Tile& tile) {
  Stages ring;
  for (Share share(p); share.has_item(p); share.advance(p), ring.advance()) {
    Index image = (p.items - 1 - share.item) / TILES;
    const int x = take_digit(image, p.patches(2)) * PATCH_WIDTH;
    const int y = take_digit(image, p.patches(1)) * PATCH_HEIGHT;
    const int z = take_digit(image, p.patches(0));
    const int input[] = {int(z * p.plane_stride + tile.plane * p.dilation(0) - p.padding(0)),
                         int(y + tile.row * p.dilation(1) - p.padding(1)), x};
    const int gradient[] = {z, y, int(x + p.padding(2) - (ROW_TAPS - 1) * p.dilation(2))};
    ring.await_empty();
    barrier_arrive_expecting(ring.full(), INPUT_HEIGHT * INPUT_ROW + PATCH_HEIGHT * GRADIENT_ROW);
    load_patch({address_of(ring), ring.full(), false}, p.maps[0],
               tile.group * p.channels + tile.channel, image, input);
    load_patch({address_of(ring) + GRADIENT_AT, ring.full(), false}, p.maps[1],
               tile.group * p.filters + tile.filter, image, gradient);
  }
}

// Past the filter's last row, the instruction reads whatever the stage holds. Those rows of its
// result are never stored.
DEVICE void multiply_patch(Sums& sums, u32 stage, int first_row) {
  constexpr int TAP_ROW = Params::dilation(1) * INPUT_ROW;
  const auto input = Descriptor::of(stage + first_row * TAP_ROW, TAP_ROW, INPUT_ROW, INPUT_LINE);
  const auto gradient = Descriptor::of(stage + GRADIENT_AT, Params::dilation(2) * GRADIENT_LINE,
                                       GRADIENT_ROW, GRADIENT_LINE);
  wgmma_begin();
#pragma unroll
  for (int y = 0; y < PATCH_HEIGHT; y += 2) {
#pragma unroll
    for (int x = 0; x < PATCH_WIDTH; x += 8) {
      wgmma<Factor, true, true>(sums[0], input.at((y * INPUT_ROW + x * INPUT_LINE) / sizeof(Unit)),
                                gradient.at((y * GRADIENT_ROW + x * GRADIENT_LINE) / sizeof(Unit)));
    }
  }
  wgmma_commit();
}

// Whether any of 8 channels is of one group with any of 8 filters.
DEVICE bool are_joined(int channel, int filter) {
  constexpr u32 CHANNELS = Params::channels / MERGED, FILTERS = Params::filters / MERGED;
  return channel < Params::channels && filter < Params::filters &&
         (MERGED == 1 || (channel / CHANNELS <= (filter + 7) / FILTERS &&
                          filter / FILTERS <= (channel + 7) / CHANNELS));
}

// Each fragment of 8 channels by 8 filters is 256 adjacent bytes.
DEVICE void store_sums(const Params& p, const Tile& tile, const Sums& sums, int warp) {
  constexpr Index TAPS = Params::filter(0) * Params::filter(1) * ROW_TAPS;
  constexpr Index UNITS = ceil_div<Index>(Params::channels, 8);
  constexpr Index OCTETS = ceil_div<Index>(Params::filters, 8);
  const int row = tile.row + warp * 16 / TILE_CHANNELS;
  const int first_channel = tile.channel + warp * 16 % TILE_CHANNELS;
  if (row >= p.filter(1)) return;
  const Index octet = (tile.split * p.groups + tile.group) * OCTETS + tile.filter / 8;
  const Index tap = (tile.plane * p.filter(1) + row) * ROW_TAPS;
  float* first =
      p.partials + ((octet * UNITS + first_channel / 8) * TAPS + tap) * 64 + threadIdx.x % 32 * 2;
#pragma unroll
  for (int i = 0; i < ROW_TAPS * TILE_FILTERS / 4; ++i) {
    const int unit = i % 2, panel = i / 2 * 8 / TILE_FILTERS, filter = i / 2 * 8 % TILE_FILTERS;
    if (!are_joined(first_channel + 8 * unit, tile.filter + filter)) continue;
    store(first + ((filter / 8 * UNITS + unit) * TAPS + ROW_TAPS - 1 - panel) * 64,
          Vector<float, 2>{sums[0][2 * i], sums[0][2 * i + 1]});
  }
}

DEVICE void consume(const Params& p, int warp) {
  Sums sums = {};
  pin_registers(sums);
  Stages ring;
  Release<> used;
#pragma unroll 1
  for (Share share(p); share.has_item(p); share.advance(p), ring.advance()) {
    ring.await_full();
    multiply_patch(sums, address_of(ring), warp / 4 * STACKED_ROWS);
    wgmma_wait<1>();
    used.settle();
    used = {ring.empty()};
  }
  wgmma_wait<0>();
  pin_registers(sums);
  store_sums(p, Tile(p), sums, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Params p) {
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    for (const TensorMap& map : p.maps) prefetch_tensor_map(map);
    Share::init();
    Stages::init(1, 4 * CONSUMERS);
  }
  __syncthreads();
  await_prior_grid();
  release_next_grid();

  if (warp < 4 * CONSUMERS) {
    consume(p, warp);
  } else {
    if (threadIdx.x == CONSUMERS * WARPGROUP) produce(p, Tile(p));
    if (warp == 4 * CONSUMERS + 1) attend_roll_call(p);
  }
}
