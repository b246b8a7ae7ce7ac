// Moves GROUPS units of folded channels, for PIXELS flat pixels, from a tensor to shared memory.
//
// One load brings `View::adjacent` channels of `View::vector` pixels. A thread loads all the
// channels of a unit for its run of pixels, and turns them into one unit a pixel in registers.
#pragma once

#include "common/flat/view.cuh"
#include "ptx/memory.cuh"

// A unit of folded channels.
struct Group {
  Index outer, unit;
};

template <class View, int GROUPS, int PIXELS, int TEAM>
class Gather {
  using Threads = Spread<View, TEAM>;
  static constexpr int VECTOR = View::vector, ADJACENT = View::adjacent;
  static constexpr int RUNS = PIXELS / VECTOR, LOADS = UNIT_ELEMENTS / ADJACENT;
  static constexpr int PASSES = ceil_div(RUNS, Threads::RUN_THREADS);
  static constexpr int STEPS = ceil_div(GROUPS, Threads::LINE_THREADS);
  static constexpr int LOAD_BYTES = VECTOR * ADJACENT * sizeof(Element);
  using Words = Vector<u32, ceil_div(LOAD_BYTES, 4)>;
  static_assert(PIXELS % VECTOR == 0, "a load may not straddle the tile's end");

 public:
  DEVICE explicit Gather(u32 member) : threads_{member} {}

  // `group_of(i)` names the tile's unit `i`.
  template <class GroupOf>
  DEVICE void fetch(const Params& p, const View& view, Index conv_group, Index first_pixel,
                    GroupOf group_of) {
    for_each_load(p, view, conv_group, first_pixel, group_of,
                  [&](Words& words, const Element* address, bool exists, Index, Index) {
                    if constexpr (LOAD_BYTES == 2) {
                      words.at[0] = exists ? load<u16>(address) : 0;
                    } else {
                      words = exists ? load<Words>(address) : Words{};
                    }
                  });
  }

  // In place of `fetch` and `stash`, where each load is a unit. If `is_wanted`, starts copies to
  // `target_of(group, pixel)`.
  template <class GroupOf, class TargetOf>
  DEVICE void copy(const Params& p, const View& view, Index conv_group, Index first_pixel,
                   GroupOf group_of, bool is_wanted, TargetOf target_of) const {
    static_assert(ADJACENT == UNIT_ELEMENTS && !SAME<Factor, tf32>, "a copy changes nothing");
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Spot pixel = pixel_spot(p, view, conv_group, first_pixel + threads_.run(pass));
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const Group group = group_of(threads_.line(step));
        const Spot channel = channel_spot(view, group.outer, group.unit * UNIT_ELEMENTS);
        copy_unit_if(is_wanted && is_in_tile(pass, step),
                     target_of(threads_.line(step), threads_.run(pass)),
                     view.data + pixel.offset + channel.offset, is_inside(view, pixel, channel));
      }
    }
  }

  // Applies a prologue to what `fetch` has brought, with the same arguments. Padding stays zero.
  template <class Prologue, class GroupOf>
  DEVICE void apply(const Params& p, const View& view, Index conv_group, Index first_pixel,
                    GroupOf group_of) {
    constexpr int N = VECTOR * ADJACENT;
    const auto of_zero = Prologue::template evaluate<1>(
        p, {}, [](int, int) { return 0.0f; }, [](int) { return typename Prologue::Terms{}; });
    const bool keeps_zeros = Prologue::TERMS == 0 && of_zero.at[0][0] == 0;
    for_each_load(
        p, view, conv_group, first_pixel, group_of,
        [&](Words& words, const Element*, bool exists, Index outer, Index inner) {
          const auto value_of = [&](int, int e) { return element_of<Element>(words.at, e); };
          const auto terms_of = [&](int e) {
            const Index own = smaller<Index>(inner + e % ADJACENT, View::folded_channels - 1);
            return Prologue::terms_of(
                p, conv_group * View::channels + unfold<View>(outer, own).channel);
          };
          const auto results = Prologue::template evaluate<N>(p, {}, value_of, terms_of);
          if constexpr (LOAD_BYTES == 2) {
            words.at[0] = narrow_pair<Element>(results.at[0][0], 0);
          } else {
            words = reinterpret<Words>(narrow<Element>(results.at[0]));
          }
          if (!keeps_zeros && !exists) words = {};
        });
  }

  // Stores `[group][pixel]` units of channels, with `pitch` units for each group.
  DEVICE void stash(Unit* tile, int pitch) const {
    for_each_item([&](int group, int run, const Words(&loaded)[LOADS]) {
      Unit units[VECTOR];
#pragma unroll
      for (int pixel = 0; pixel < VECTOR; ++pixel)
        units[pixel] = to_factors(unit_of(loaded, pixel));
      // Lanes are VECTOR units apart, so each starts on another unit, to spread over the banks.
      const int turn = run * VECTOR / 8 % VECTOR;
      permute(units, turn);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) tile[group * pitch + run * VECTOR + (i ^ turn)] = units[i];
    });
  }

  // Stores `[pixel / 4][channel]` units of four TF32 pixels, with `pitch` units for each four.
  DEVICE void stash_by_pixels(Unit* tile, int pitch) const {
    for_each_item([&](int group, int run, const Words(&loaded)[LOADS]) {
      Vector<u32, VECTOR> channels[UNIT_ELEMENTS];
#pragma unroll
      for (int i = 0; i < UNIT_ELEMENTS * VECTOR; ++i) {
        channels[i / VECTOR].at[i % VECTOR] =
            round_to_tf32(word_of(loaded, i / VECTOR, i % VECTOR));
      }
      // Lanes along the channels are half the banks apart, so each pair starts on another channel.
      const int turn = View::lines_adjoin ? threads_.line(0) / 2 : 0, first = run * VECTOR;
      permute(channels, turn);
#pragma unroll
      for (int i = 0; i < UNIT_ELEMENTS; ++i) {
        Unit& unit = tile[first / 4 * pitch + group * UNIT_ELEMENTS + (i ^ turn)];
        store(&unit.at[first % 4], channels[i]);
      }
    });
  }

 private:
  // Visits each load's registers and address, with its outer phase and its folded channel.
  template <class GroupOf, class Visit>
  DEVICE void for_each_load(const Params& p, const View& view, Index conv_group, Index first_pixel,
                            GroupOf group_of, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Spot pixel = pixel_spot(p, view, conv_group, first_pixel + threads_.run(pass) * VECTOR);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const Group group = group_of(threads_.line(step));
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
          const Index inner = group.unit * UNIT_ELEMENTS + i * ADJACENT;
          const Spot channel = channel_spot(view, group.outer, inner);
          const bool exists = is_in_tile(pass, step) && is_inside(view, pixel, channel);
          // Made here, so that the loads are predicated. Made under their condition, they branch.
          const Element* address = view.data + pixel.offset + channel.offset;
          visit(loaded_[pass][step][i], address, exists, group.outer, inner);
        }
      }
    }
  }

  DEVICE bool is_in_tile(int pass, int step) const {
    return ((pass + 1) * Threads::RUN_THREADS <= RUNS || threads_.run(pass) < RUNS) &&
           ((step + 1) * Threads::LINE_THREADS <= GROUPS || threads_.line(step) < GROUPS);
  }

  template <class Visit>
  DEVICE void for_each_item(Visit visit) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        if (is_in_tile(pass, step))
          visit(threads_.line(step), threads_.run(pass), loaded_[pass][step]);
      }
    }
  }

  static DEVICE int place_of(int channel, int pixel) {
    return pixel * ADJACENT + channel % ADJACENT;
  }

  static DEVICE u32 word_of(const Words (&loaded)[LOADS], int channel, int pixel) {
    return loaded[channel / ADJACENT].at[place_of(channel, pixel) * sizeof(Element) / 4];
  }

  static DEVICE Unit unit_of(const Words (&loaded)[LOADS], int pixel) {
    Unit unit;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int channel = word * UNIT_ELEMENTS / 4;
      unit.at[word] = word_of(loaded, channel, pixel);
      if constexpr (sizeof(Element) == 2 && ADJACENT == 1) {
        const u32 halves = pixel % 2 == 0 ? 0x5410 : 0x7632;
        unit.at[word] = __byte_perm(unit.at[word], word_of(loaded, channel + 1, pixel), halves);
      }
    }
    return unit;
  }

  // Moves item `i ^ turn` to `i`, with no register indexed at run time.
  template <class Item, int N>
  static DEVICE void permute(Item (&items)[N], int turn) {
#pragma unroll
    for (int bit = 1; bit < N; bit *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!(i & bit)) swap_if(turn & bit, items[i], items[i + bit]);
      }
    }
  }

  template <class Item>
  static DEVICE void swap_if(bool swaps, Item& a, Item& b) {
#pragma unroll
    for (int word = 0; word < int(sizeof(Item) / sizeof(u32)); ++word) {
      const u32 first = a.at[word], second = b.at[word];
      a.at[word] = swaps ? second : first;
      b.at[word] = swaps ? first : second;
    }
  }

  const Threads threads_;
  Words loaded_[PASSES][STEPS][LOADS];
};
