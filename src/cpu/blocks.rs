//! Cutting extents into blocks.

use std::ops::Range;

/// The float32 values in a cache line.
pub const LINE: usize = 16;

/// `0..len` in blocks of `size`, the last of which may be short.
pub fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(size)).map(move |index| block(len, size, index))
}

/// One of [`blocks`].
pub fn block(len: usize, size: usize, index: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// `range` in [`blocks`].
pub fn blocks_of(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = range.start;
    blocks(range.len(), size).map(move |block| start + block.start..start + block.end)
}

/// The smallest size that cuts `len` into as few blocks as `limit` does. At least 1.
pub fn even_block(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit.max(1)))
}

/// As [`even_block`], in whole multiples of `unit`.
pub fn even_multiple(len: usize, limit: usize, unit: usize) -> usize {
    even_block(len.div_ceil(unit), limit / unit) * unit
}

/// An odd number of cache lines that holds `len`, so that rows at this pitch use every cache set.
pub fn odd_pitch(len: usize) -> usize {
    (len.div_ceil(LINE) | 1) * LINE
}
