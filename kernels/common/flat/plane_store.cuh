// A warp's 16 channels by WIDTH flat pixels, from `wgmma`'s fragments to planes of any alignment.
//
// L2 is slow to merge parts of a sector. So a channel's pixels are staged without their padding,
// and as far from a unit's start as the first will lie in memory. The copy engine then takes whole
// sectors. The last OVERLAP pixels are also the next tile's first, and complete the sector that the
// two share.
//
//   sectors   |               |               |               |               |
//   pixels             head   |     whole     |     whole     |   tail : overlap
//
// A head or tail that no tile can complete goes element by element, as do a tile's later images.
//
// Expects
//   OVERLAP, STAGING_LINE_BYTES
#pragma once

#include "common/flat/view.cuh"
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"

template <class View, int WIDTH>
class PlaneStore {
  static constexpr int SECTOR = 2 * UNIT_ELEMENTS;

 public:
  // For the warpgroup's 64 channels from `first_row` on, in one group.
  DEVICE PlaneStore(const Params& p, const View& view, u8* staging, Index group, Index first_row)
      : p_(p),
        view_(view),
        lane_(opaque(int(threadIdx.x % 32))),
        lines_(staging + own_row() * STAGING_LINE_BYTES),
        planes_(p.result + (group * View::channels + first_row + own_row()) * view.stride(1)),
        rows_(smaller<Index>(16, View::channels - first_row - own_row())) {}

  // `value_of(i)` is element `i` of the lane's fragment.
  template <class ValueOf>
  DEVICE void put(Index first_pixel, ValueOf value_of) const {
    static_assert((WIDTH + UNIT_ELEMENTS) * sizeof(Element) <= STAGING_LINE_BYTES,
                  "a channel's pixels must fit its line");
    const Index begin = number_of(first_pixel).offset;
    const auto count_within = [&](int pixels) -> int {
      return smaller<Index>(number_of(first_pixel + pixels).offset, p_.batch * plane()) - begin;
    };
    const int held = count_within(WIDTH), owned = count_within(WIDTH - OVERLAP);
    if (rows_ <= 0 || held <= 0) return;
    Element* run = address_of(begin);
    await_box_stores<0>();
    __syncwarp();
    stage(run, first_pixel, begin, value_of);
    fence_async_reads();
    __syncwarp();
    const int in_first_image = smaller<Index>(held, plane() - begin % plane());
    const int shared = begin % plane() == 0 ? 0 : smaller(count_within(OVERLAP), in_first_image);
    copy_run(run, shared, smaller(owned, in_first_image), in_first_image);
    if (owned <= in_first_image) return;
#pragma unroll 1
    for (int i = in_first_image + lane_; i < held; i += 32) {
      Element* target = address_of(begin + i);
#pragma unroll 4
      for (int row = 0; row < rows_; ++row) target[row * view_.stride(1)] = staged(run, row)[i];
    }
  }

 private:
  static DEVICE int own_row() { return threadIdx.x % WARPGROUP / 32 * 16; }

  // The elements since the last multiple of `size` of them in memory.
  static DEVICE int excess(const Element* address, u32 size) {
    return u32(reinterpret_cast<u64>(address)) / sizeof(Element) % size;
  }

  DEVICE Index plane() const { return view_.size(0) * view_.size(1) * view_.size(2); }

  // The real pixels before a flat one, in all images.
  DEVICE Place number_of(Index flat) const {
    if (p_.period(0) * p_.period(1) * p_.period(2) == plane()) return {flat, true};
    Place number = {0, true};
    Index inner = 1;
#pragma unroll
    for (int axis = 2; axis >= 0; inner *= view_.size(axis--)) {
      const Index at = take_digit(flat, p_.period(axis));
      const bool is_real = p_.period(axis) == view_.size(axis) || at < view_.size(axis);
      number = {is_real ? at * inner + number.offset : view_.size(axis) * inner,
                number.exists && is_real};
    }
    return {flat * plane() + number.offset, number.exists};
  }

  DEVICE Element* address_of(Index number) const {
    const Index pixel = take_digit(number, plane());
    return planes_ + number * view_.stride(0) + pixel;
  }

  DEVICE Element* staged(const Element* run, int row) const {
    return reinterpret_cast<Element*>(lines_ + row * STAGING_LINE_BYTES) +
           excess(run + row * view_.stride(1), UNIT_ELEMENTS);
  }

  template <class ValueOf>
  DEVICE void stage(const Element* run, Index first_pixel, Index begin, ValueOf value_of) const {
    Element* const lines[2] = {staged(run, lane_ / 4), staged(run, lane_ / 4 + 8)};
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      const Place number = number_of(first_pixel + lane_ % 4 * 2 + i / 2 * 8 + i % 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Element value = narrow<Element>(value_of(i / 2 * 4 + half * 2 + i % 2));
        if (number.exists) lines[half][int(number.offset - begin)] = value;
      }
    }
  }

  // Of the `held` pixels, the first `owned` are this tile's, and the tile before holds the first
  // `shared` too. Half of the lanes take the heads, and the others the tails.
  DEVICE void copy_run(Element* run, int shared, int owned, int held) const {
    const int row = lane_ % 16;
    Element* target = run + row * view_.stride(1);
    const int head = -excess(target, SECTOR) & (SECTOR - 1);
    const int reach = smaller(owned + SECTOR - 1, held) - head;
    const int whole = reach < 0 ? 0 : reach & -SECTOR;
    if (lane_ < rows_ && whole > 0) {
      store_bulk(target + head, shared_address(staged(run, row) + head), whole * sizeof(Element));
    }
    const int first = lane_ < 16 ? 0 : head + whole;
    const int end = lane_ >= 16 ? owned : head <= shared ? 0 : smaller(head, held);
    if (!__any_sync(~0u, first < end)) return;
#pragma unroll 8
    for (int other = 0; other < 16; ++other) {
      const int loose = __shfl_sync(~0u, first, (lane_ & 16) + other) + lane_ % 16;
      const bool exists = loose < __shfl_sync(~0u, end, (lane_ & 16) + other) && other < rows_;
      const Element value = staged(run, other)[exists ? loose : 0];
      if (exists) run[other * view_.stride(1) + loose] = value;
    }
  }

  const Params& p_;
  const View& view_;
  const int lane_;
  u8* const lines_;
  Element* const planes_;
  const int rows_;
};
