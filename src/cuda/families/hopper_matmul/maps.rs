//! A product's factors and results as TMA sees them.

use crate::cuda::families::common::common_power_of_two;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::lined::{Images, LinedGemm, Source, pitch};
use crate::cuda::program::{Buffer, TensorMap};

impl LinedGemm {
    /// The elements of one swizzled line.
    pub fn line(&self) -> usize {
        line_elements(self.numerics)
    }

    /// Describes source `index` to TMA, in boxes of one stage's depth.
    pub fn map(&self, index: usize, box_outer: usize) -> TensorMap {
        let bytes = self.numerics.dtype.bytes();
        let transposed = self.transposed[index.min(1)];
        let line = self.line();
        let map = |buffer: Buffer, sizes, strides: Vec<usize>| TensorMap {
            buffer,
            dtype: self.numerics.dtype,
            rounds_to_tf32: self.numerics.tf32,
            sizes,
            strides: strides.into_iter().map(|stride| stride * bytes).collect(),
            tile: if transposed { vec![box_outer, line] } else { vec![line, box_outer] },
            line_step: 1,
            windows: Vec::new(),
        };
        match self.sources[index] {
            Source::Matrix(factor) => {
                let factor = if transposed { factor.transposed() } else { factor };
                map(factor.buffer, vec![factor.depth, factor.outer], vec![pitch(&factor)])
            }
            Source::Filters(weight, _) => {
                map(weight.buffer, vec![weight.depth, weight.outer], vec![pitch(&weight)])
            }
            Source::Images(images) | Source::Planes(images) => {
                let Images { buffer, batch, channels, pixels, .. } = images;
                let strides = vec![pixels, pixels * channels];
                let mut map = map(buffer, vec![pixels, channels, batch], strides);
                map.tile.push(1);
                map
            }
            Source::Windows(windows) => {
                let tiled = map(windows.buffer, windows.sizes(), windows.strides());
                TensorMap { windows: windows.corners(), ..tiled }
            }
        }
    }

    /// Describes a result to TMA, in boxes of a warp's rows.
    pub fn result_map(&self, buffer: Buffer) -> TensorMap {
        let (sizes, strides, tile) = match self.planes() {
            Some(Images { batch, pixels, .. }) => (
                vec![pixels, self.rows, batch],
                vec![pixels, pixels * self.rows],
                vec![self.line(), 16, 1],
            ),
            None => (vec![self.columns, self.rows], vec![self.columns], vec![self.line(), 16]),
        };
        let dtype = self.numerics.dtype;
        TensorMap {
            buffer,
            dtype,
            rounds_to_tf32: false,
            sizes,
            strides: strides.into_iter().map(|stride| stride * dtype.bytes()).collect(),
            tile,
            line_step: 1,
            windows: Vec::new(),
        }
    }

    /// The bytes, up to a line, on which the lines of source `index` start in tiles of `outer` indices.
    pub fn line_alignment(&self, index: usize, outer: usize) -> usize {
        let pitch = match self.sources[index] {
            Source::Matrix(factor) if self.transposed[index] => pitch(&factor.transposed()),
            Source::Matrix(factor) => pitch(&factor),
            Source::Windows(windows) => windows.pitch,
            Source::Filters(_, tap_pitch) => tap_pitch,
            Source::Images(images) | Source::Planes(images) => images.pixels,
        };
        let has_tiles_across = self.transposed[index] && outer < [self.rows, self.columns][index];
        let step = if has_tiles_across { outer } else { 0 };
        common_power_of_two(self.line(), [pitch, step]) * self.numerics.dtype.bytes()
    }

    /// What is read of source `index`.
    pub fn bytes(&self, index: usize) -> usize {
        let elements = match self.sources[index] {
            Source::Windows(windows) => windows.sizes().iter().product(),
            _ => usize::MAX,
        };
        elements.min([self.rows, self.columns * self.products][index] * self.depth)
            * self.numerics.dtype.bytes()
    }

    /// Of a stage's `lines` of source `index`, how many end out of bounds, in the mean.
    pub fn ragged_lines(&self, index: usize, lines: usize) -> f64 {
        let length = match self.sources[index] {
            Source::Windows(windows) => windows.channels,
            Source::Images(images) | Source::Planes(images) => images.pixels,
            _ if self.transposed[index] => [self.rows, self.columns][index],
            _ => self.depth,
        };
        let is_ragged = !length.is_multiple_of(self.line());
        f64::from(is_ragged) * lines as f64 / length.div_ceil(self.line()) as f64
    }

    /// How many of them lie wholly past the end of the depth, in the mean.
    pub fn absent_lines(&self, index: usize, lines: usize) -> f64 {
        let depth = match self.sources[index] {
            Source::Filters(weight, _) => weight.outer,
            _ => self.depth,
        };
        let absent = 1.0 - depth as f64 / depth.next_multiple_of(self.line()) as f64;
        f64::from(self.transposed[index]) * lines.next_multiple_of(self.line()) as f64 * absent
    }
}
