//! A weight gradient whose two tensors TMA can read by patches, in place or after copies.

use crate::cuda::families::common::conv_tensor::ConvTensor;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::{Target, flat, hopper, unit_elements};
use crate::cuda::program::{Buffer, TensorMap};
use crate::error::require;
use crate::problem::{ConvPass, ConvProblem, Problem};
use crate::{Error, Result};

pub struct PatchLayer {
    pub conv: ConvProblem,
    /// Where the input and the output's gradient lie, and the elements from one pixel to the next.
    tensors: [(ConvTensor, Buffer, usize); 2],
    pub copies: Copies,
}

/// What TMA loads of a tensor for one stage.
#[derive(Debug, Clone, Copy)]
pub struct PatchBox {
    pub channels: usize,
    pub width: usize,
    pub height: usize,
}

impl PatchBox {
    pub fn lines(self) -> usize {
        self.width * self.height
    }

    pub fn bytes(self) -> usize {
        self.lines() * self.channels * 2
    }
}

impl PatchLayer {
    pub fn of(problem: &Problem, target: Target) -> Result<Self> {
        let &Problem::Conv(conv @ ConvProblem { pass: ConvPass::WeightGrad, .. }) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        hopper::check(conv.numerics, target)?;
        require(!conv.numerics.tf32, "wgmma transposes 16-bit types only")?;
        let [_, height, width] = conv.axes;
        let slides = (height.stride, width.stride) == (1, 1) && width.filter > 1;
        require(slides && flat::applies(&conv), "the taps share no patch")?;
        let [input, _, gradient] = ConvTensor::all(&conv);
        let mut copies = Copies::default();
        let tensors = [input, gradient].map(|tensor| match tensor.pixel_pitch() {
            Some(pitch) => (tensor, tensor.operand.into(), pitch),
            None => {
                let copy = copies.pack(&tensor.pixels(), false, unit_elements(conv.numerics));
                (tensor, copy.buffer, copy.layout.outer_stride)
            }
        });
        let are_reached = tensors.iter().all(|(tensor, _, pitch)| tensor.is_within_reach(*pitch));
        require(are_reached, "the tensors are too large for TMA")?;
        Ok(Self { conv, tensors, copies })
    }

    /// The bytes from one pixel to the next, in the input (0) or the gradient (1).
    pub fn pitch_bytes(&self, side: usize) -> usize {
        2 * self.tensors[side].2
    }

    pub fn map(&self, side: usize, patch: PatchBox) -> TensorMap {
        let (tensor, buffer, pitch) = self.tensors[side];
        tensor.patch_map(buffer, pitch, [patch.channels, patch.width, patch.height])
    }
}
