// The terms and the sums of 64 channels, spread over a warp's lanes so that they take few
// registers.
//
// To finish runs of channels, a warp is 4 pixels by 8 lanes along the channels, and each lane
// *owns* 8 channels: one run of 16-bit elements, or two of 32-bit ones that are 32 channels apart.
//
// Expects
//   p.channel_sums, p.summed_images,      the parts of the sums, which finish_sums.cu adds
//   p.summed_parts, p.summed_channels
#pragma once

#include "common/fusion/epilogue.cuh"

constexpr int OWNED_CHANNELS = 8;

// Of the 64.
DEVICE int owned_channel(int i) {
  return (i / UNIT_ELEMENTS * 8 + threadIdx.x % 8) * UNIT_ELEMENTS + i % UNIT_ELEMENTS;
}

// Which part of which channel's sums a warp has.
struct SumsPart {
  Index part, channel;
  bool exists;
};

class WarpChannels {
 public:
  using OwnTotals = Epilogue::Totals[OWNED_CHANNELS];

  // Computes the terms. `channel_of(i)` names channel `i` of the 64, and must exist.
  template <class ChannelOf>
  DEVICE void load_terms(const Params& p, Index image, ChannelOf channel_of) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      held_[i] = Epilogue::terms_of(p, channel_of(2 * lane() + i), image * p.summed_channels);
  }

  // Every lane calls it. The channel must be odd if `is_odd`, which is known at compile time.
  DEVICE Epilogue::Terms terms_at(int channel, bool is_odd) const {
    Epilogue::Terms terms = {};
#pragma unroll
    for (int t = 0; t < Epilogue::TERMS; ++t) {
      terms.at[t] = __shfl_sync(~0u, held_[is_odd].at[t], channel / 2);
    }
    return terms;
  }

  // Adds up the four lanes that own the same channels. Each exchange halves what a lane keeps.
  DEVICE void add(const OwnTotals& own) {
    const auto exchange = [](Total low, Total high, int distance) {
      const bool is_upper = lane() & distance;
      return (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, distance);
    };
#pragma unroll
    for (int n = 0; n < 2 * Epilogue::SUMS; ++n) {
      const int i = n % 2, sum = n / 2;
      totals_[i].at[sum] += exchange(exchange(own[i].at[sum], own[i + 4].at[sum], 16),
                                     exchange(own[i + 2].at[sum], own[i + 6].at[sum], 16), 8);
    }
  }

  // Writes the sums of `image`, and starts again. `part_of(i)` places channel `i` of the 64.
  template <class PartOf>
  DEVICE void write_sums(const Params& p, Index image, PartOf part_of) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const SumsPart own = part_of(owned_channel(lane() / 8 * 2 + i));
      const Index line = (image * p.summed_parts + own.part) * Epilogue::SUMS;
#pragma unroll
      for (int sum = 0; sum < Epilogue::SUMS; ++sum) {
        if (own.exists)
          p.channel_sums[(line + sum) * p.summed_channels + own.channel] = totals_[i].at[sum];
      }
      totals_[i] = {};
    }
  }

 private:
  static DEVICE int lane() { return threadIdx.x % 32; }

  Epilogue::Terms held_[2];
  Epilogue::Totals totals_[2] = {};
};
