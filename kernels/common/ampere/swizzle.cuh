// LINES lines of UNITS units in shared memory, as `cp.async` writes and `ldmatrix` reads them.
//
// A line of more than 128 bytes is cut into panels. Within a panel each line's units are permuted,
// so that one unit of any 8 neighbouring lines meets every bank once, and so do two neighbouring
// units of 4 lines. The pattern repeats every 8 lines.
#pragma once

#include "common/values.cuh"

template <int UNITS, int LINES>
struct Swizzled {
  static constexpr int LINE_UNITS = UNITS <= 2 ? 2 : UNITS <= 4 ? 4 : 8;
  static constexpr int PANELS = ceil_div(UNITS, LINE_UNITS);
  static constexpr int LINE_BYTES = LINE_UNITS * sizeof(Unit);
  static constexpr int PANEL_BYTES = ceil_div(LINES, 8) * 8 * LINE_BYTES;
  static constexpr int BYTES = PANELS * PANEL_BYTES;

  static DEVICE u32 offset(u32 unit, u32 line) {
    const u32 turn = LINE_UNITS == 2   ? line / 4 % 2
                     : LINE_UNITS == 4 ? (line & 2) + line / 4 % 2
                                       : line % 4 * 2 + line / 4 % 2;
    return unit / LINE_UNITS * PANEL_BYTES + line * LINE_BYTES +
           (unit % LINE_UNITS ^ turn) * sizeof(Unit);
  }
};
