//! A fusion with no product: one pass over memory.

use serde::{Deserialize, Serialize};

use super::{DType, Extent, Footprint, Fusion, MAX_ALIGNMENT, Numerics, Operand};

/// A fully aligned tensor with no gaps. Images and pixels are products of sizes, so may pass 2^31.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DenseShape {
    /// The outermost size.
    pub images: usize,
    /// The length of a bias.
    pub channels: usize,
    /// Of each image.
    pub pixels: usize,
    /// Whether it lies as `[images, pixels, channels]`, and not as `[images, channels, pixels]`.
    pub channels_last: bool,
}

impl DenseShape {
    /// All of them.
    pub fn elements(&self) -> usize {
        self.images * self.channels * self.pixels
    }

    /// The elements that lie together even in a slice of a wider tensor's channels.
    pub fn period(&self) -> usize {
        if self.channels_last { self.channels } else { self.channels * self.pixels }
    }

    /// The tensors of a fusion that runs over this shape, in a problem of the type `dtype`.
    pub fn footprints(
        self,
        fusion: &Fusion,
        dtype: DType,
        operand: fn(u8) -> Operand,
    ) -> impl Iterator<Item = Footprint> {
        fusion.tensors().iter().zip(0..).map(move |(tensor, place)| {
            let dtype = tensor.dtype.unwrap_or(dtype);
            let gaps = (self.elements() / self.period() - 1) * tensor.gap as usize;
            let (span, alignment) = match tensor.extent {
                Extent::Element => (self.elements() + gaps, MAX_ALIGNMENT),
                Extent::Image => (self.images * self.channels, dtype.bytes()),
                _ => (self.channels, dtype.bytes()),
            };
            let is_written = tensor.is_written;
            Footprint { operand: operand(place), dtype, span, alignment, is_written }
        })
    }
}

/// Runs steps for each element of a shape: normalisation, its statistics, or the backward pass
/// through a bias, an activation and a gate.
///
/// What they return, if anything, goes to [`Operand::Output`]. Their own tensors are those of
/// [`Operand::Epilogue`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PointwiseProblem {
    /// The type of the value and the result. The sums' order is always fixed.
    pub numerics: Numerics,
    /// Of the value, the result and every tensor of [`Extent::Element`].
    pub shape: DenseShape,
    /// They have no [`Step::Up`](super::Step::Up).
    pub fusion: Fusion,
    /// Whether the result replaces the value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_place: bool,
}

impl PointwiseProblem {
    /// Where the value is, if the steps read one.
    pub fn value(&self) -> Operand {
        if self.in_place { Operand::Output } else { Operand::Input }
    }

    /// The elements of the value or the result; 0 for one that is absent.
    pub fn span(&self, operand: Operand) -> usize {
        match operand {
            _ if operand == self.value() && self.fusion.reads_value() => self.shape.elements(),
            Operand::Output if self.fusion.returned().is_some() => self.shape.elements(),
            _ => 0,
        }
    }
}
