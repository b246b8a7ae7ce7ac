//! A channels-last tensor, of which TMA loads *patches*: boxes of pixels, with a line for each.

use super::conv_tensor::ConvTensor;
use super::lined::{Reader, pitch};
use crate::cuda::program::{Buffer, TensorMap};

impl ConvTensor {
    /// Whether TMA's coordinates and strides reach all of it, with `pitch` elements to a pixel.
    pub fn is_within_reach(&self, pitch: usize) -> bool {
        let [images, _, pixels @ ..] = self.shape;
        let elements = pixels.into_iter().fold(images.saturating_mul(pitch), usize::saturating_mul);
        self.shape.iter().all(|&size| size < 1 << 30) && elements < 1 << 37
    }

    /// The elements from one pixel to the next, if TMA can read it in place.
    pub fn pixel_pitch(&self) -> Option<usize> {
        let pixels = self.pixels().as_factor().filter(|it| Reader::Tma.reads(it, false))?;
        Some(pitch(&pixels)).filter(|&pitch| self.is_within_reach(pitch))
    }

    /// For `load_patch`, of itself or of a copy in `buffer`.
    pub fn patch_map(
        &self,
        buffer: Buffer,
        pitch: usize,
        [line, across, down]: [usize; 3],
    ) -> TensorMap {
        let [images, channels, depth, height, width] = self.shape;
        let pixels = [1, width, width * height, width * height * depth];
        TensorMap {
            buffer,
            dtype: self.numerics.dtype,
            rounds_to_tf32: self.numerics.tf32,
            sizes: vec![channels, width, height, depth, images],
            strides: pixels.map(|pixels| pixels * pitch * self.numerics.dtype.bytes()).into(),
            tile: vec![line, across, down, 1, 1],
            line_step: 1,
            windows: Vec::new(),
        }
    }
}
