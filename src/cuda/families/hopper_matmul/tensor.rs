//! A convolution's tensors as TMA reads them.

use super::gemm::is_readable;
use super::windows::{Sweep, Windows};
use crate::cuda::families::common::conv_tensor::ConvTensor;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::packing::Copies;
use crate::problem::MatrixLayout;

impl ConvTensor {
    /// Its windows, if TMA can gather them in place.
    pub(super) fn windows(&self, sweeps: [Sweep; 3]) -> Option<Windows> {
        windows_of(&self.pixels().as_factor()?, self.shape[0], sweeps)
    }

    /// A weight as `[filter, (tap, channel)]`, with a multiple of `multiple` channels to each tap.
    /// It is copied unless it lies so.
    pub(super) fn filters(&self, multiple: usize, copies: &mut Copies) -> Factor {
        let [filters, channels, ..] = self.shape;
        let lies_so = self.is_channels_last() && channels.is_multiple_of(multiple);
        let in_place = self.pixels().as_factor().filter(|taps| lies_so && is_readable(taps, false));
        let taps = in_place.unwrap_or_else(|| copies.pack(&self.pixels(), false, multiple));
        let depth = taps.outer / filters * channels.next_multiple_of(multiple);
        let layout = MatrixLayout { outer_stride: depth, ..taps.layout };
        Factor { outer: filters, depth, layout, ..taps }
    }
}

/// The windows of `[pixel of the batch, channel]`, if TMA can gather them.
pub fn windows_of(pixels: &Factor, batch: usize, sweeps: [Sweep; 3]) -> Option<Windows> {
    let Factor { buffer, numerics, depth: channels, layout, .. } = *pixels;
    let windows = Windows { buffer, numerics, batch, channels, pitch: layout.outer_stride, sweeps };
    (pixels.outer > 1 && is_readable(pixels, false) && windows.are_readable()).then_some(windows)
}
