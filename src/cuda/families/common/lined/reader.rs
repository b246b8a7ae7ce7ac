//! What brings a factor's lines to shared memory, and what it asks of them.

use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::{UNIT_BYTES, unit_elements};
use crate::problem::Numerics;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// For `wgmma`. It fills up with zeros from any element.
    Tma,
    /// For `mma.sync`. It copies whole units.
    CpAsync,
}

impl Reader {
    /// Whether it can read a factor in lines along its depth or, if `transposed`, its outer index.
    pub fn reads(self, factor: &Factor, transposed: bool) -> bool {
        let factor = if transposed { factor.transposed() } else { *factor };
        let (pitch, unit) = (pitch(&factor), unit_elements(factor.numerics));
        factor.layout.depth_stride == 1
            && factor.layout.alignment == UNIT_BYTES
            && pitch.is_multiple_of(unit)
            && match self {
                Self::Tma => (factor.depth..1 << 37).contains(&pitch),
                Self::CpAsync => factor.depth.is_multiple_of(unit),
            }
    }

    /// Whether either factor's lines may run along its outer index. `wgmma` transposes no TF32.
    pub fn transposes(self, numerics: Numerics) -> bool {
        self == Self::CpAsync || !numerics.tf32
    }

    /// The channels of each tap of a window are filled up with zeros to a multiple of this.
    pub fn tap_multiple(self, numerics: Numerics) -> usize {
        match self {
            Self::Tma => line_elements(numerics),
            Self::CpAsync => unit_elements(numerics),
        }
    }
}

/// The elements between a factor's lines.
pub fn pitch(factor: &Factor) -> usize {
    let unit = unit_elements(factor.numerics);
    if factor.outer == 1 { factor.depth.next_multiple_of(unit) } else { factor.layout.outer_stride }
}
