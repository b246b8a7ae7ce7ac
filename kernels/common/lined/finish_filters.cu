// sums[splits][filter][tap][padded channel] -> weight gradient[filter][channel][tap]
//
// A block adds the splits of one filter for CHANNELS channels. A warp reads a tap's line of them,
// and through shared memory they become one run of the result. Sums that were not split are
// already rounded.
//
// Expects
//   TAPS, p.channels, p.padded_channels, p.channel_blocks
//   SPLIT, p.splits, p.sums, p.elements   the elements are those of one split
//   VECTOR, p.result
#include "common/values.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

using Part = Choose<SPLIT, float, Element>;

constexpr int RUN = sizeof(Unit) / sizeof(Part), CHANNELS = 32 * RUN;
constexpr int PITCH = CHANNELS + UNIT_ELEMENTS;
static_assert(TAPS * PITCH * sizeof(Element) <= SHARED_BYTES, "every tap's line must fit");

DEVICE Vector<Element, RUN> total_at(const Params& p, Index offset) {
  if constexpr (!SPLIT) return load<Vector<Element, RUN>>(p.sums + offset);
  float total[RUN] = {};
#pragma unroll 8
  for (Index split = 0; split < p.splits; ++split) {
    const auto part = load<Vector<Part, RUN>>(p.sums + split * p.elements + offset);
#pragma unroll
    for (int i = 0; i < RUN; ++i) total[i] += widen(part.at[i]);
  }
  return narrow<Element>(total);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  auto lines = reinterpret_cast<Element(*)[PITCH]>(shared_memory());
  Index filter = blockIdx.x;
  const Index first = take_digit(filter, p.channel_blocks) * CHANNELS;
  const int channels = smaller<Index>(CHANNELS, p.channels - first);
  const int own = threadIdx.x % 32 * RUN;
  for (int tap = threadIdx.x / 32; tap < TAPS && own < channels; tap += THREADS / 32) {
    store(&lines[tap][own], total_at(p, (filter * TAPS + tap) * p.padded_channels + first + own));
  }
  __syncthreads();

  Element* result = p.result + (filter * p.channels + first) * TAPS;
  for (u32 start = threadIdx.x * VECTOR; start < channels * TAPS; start += THREADS * VECTOR) {
    Vector<Element, VECTOR> run;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) run.at[i] = lines[(start + i) % TAPS][(start + i) / TAPS];
    store(result + start, run);
  }
}
