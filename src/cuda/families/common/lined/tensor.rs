//! A convolution's tensors as windows, planes and filters.

use super::gemm::Images;
use super::reader::Reader;
use super::windows::{Sweep, Windows};
use crate::cuda::families::common::conv_tensor::ConvTensor;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::{UNIT_BYTES, unit_elements};
use crate::problem::MatrixLayout;

impl ConvTensor {
    /// Its windows, if they can be gathered in place.
    pub(super) fn windows(&self, reader: Reader, sweeps: [Sweep; 3]) -> Option<Windows> {
        windows_of(reader, &self.pixels().as_factor()?, self.shape[0], sweeps)
    }

    /// Its planes, if TMA can reach them in place.
    pub(super) fn planes(&self) -> Option<Images> {
        let [batch, channels, plane @ ..] = self.shape;
        let pixels: usize = plane.iter().product();
        let are_aligned = self.layout.alignment == UNIT_BYTES
            && pixels.is_multiple_of(unit_elements(self.numerics));
        let padded_pixels = pixels.next_multiple_of(line_elements(self.numerics));
        let images = Images { buffer: self.operand.into(), batch, channels, pixels, padded_pixels };
        (are_aligned && self.is_dense([4, 3, 2, 1, 0])).then_some(images)
    }

    /// A weight as `[filter, (tap, channel)]`, with a multiple of `multiple` channels to each tap.
    /// It is copied unless it lies so.
    pub(super) fn filters(&self, reader: Reader, multiple: usize, copies: &mut Copies) -> Factor {
        let [filters, channels, ..] = self.shape;
        let lies_so = self.is_channels_last() && channels.is_multiple_of(multiple);
        let in_place =
            self.pixels().as_factor().filter(|taps| lies_so && reader.reads(taps, false));
        let taps = in_place.unwrap_or_else(|| copies.pack(&self.pixels(), false, multiple));
        let depth = taps.outer / filters * channels.next_multiple_of(multiple);
        let layout = MatrixLayout { outer_stride: depth, ..taps.layout };
        Factor { outer: filters, depth, layout, ..taps }
    }
}

/// The windows of `[pixel of the batch, channel]`, if they can be gathered.
pub fn windows_of(
    reader: Reader,
    pixels: &Factor,
    batch: usize,
    sweeps: [Sweep; 3],
) -> Option<Windows> {
    let Factor { buffer, numerics, depth: channels, layout, .. } = *pixels;
    let padded_channels = channels.next_multiple_of(reader.tap_multiple(numerics));
    let windows = Windows {
        buffer,
        numerics,
        batch,
        channels,
        padded_channels,
        pitch: layout.outer_stride,
        sweeps,
    };
    (pixels.outer > 1 && reader.reads(pixels, false) && windows.are_readable()).then_some(windows)
}
