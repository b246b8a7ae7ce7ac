//! RMS normalisation of a product's `x`, which the kernel for few rows does as it goes.

use super::argument::{Argument, Named, refusal};
use super::framework::{Framework, apply};
use super::submission::Submission;
use super::tensor::{Location, Tensor};
use crate::Result;
use crate::problem::{MAX_ALIGNMENT, RowNorm};
use crate::registry::Device;

/// With more, tensor cores gain more than a launch costs.
const MOST_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    epsilon: f32,
    scale: Option<Named<'a>>,
}

impl<'a> RmsNorm<'a> {
    pub fn of_arguments([epsilon, scale]: [Argument<'a>; 2], x: Named) -> Result<Option<Self>> {
        match (epsilon.is_given(), scale.optional()) {
            (false, None) => Ok(None),
            (false, Some(scale)) => {
                Err(refusal(scale.name, "none, as there is no rms_eps", "a tensor"))
            }
            (true, scale) => {
                let norm = Self { epsilon: epsilon.float() as f32, scale };
                if !(0.0..f32::INFINITY).contains(&norm.epsilon) {
                    return Err(refusal(
                        epsilon.name,
                        "a finite number of at least 0",
                        epsilon.float(),
                    ));
                }
                if let Some(scale) = scale {
                    scale.check_like(x)?;
                    scale.check_rank(1..=1, "[K]")?;
                }
                Ok(Some(norm))
            }
        }
    }

    pub fn check_depth(self, depth: i64) -> Result<()> {
        self.scale.map_or(Ok(()), |scale| scale.check_shape("a row of x", &[depth]))
    }

    /// Whether a product of these factors has a kernel that does it.
    pub fn rides_with(self, rows: usize, mut factors: impl Iterator<Item = Named<'a>>) -> bool {
        rows <= MOST_ROWS
            && factors.all(|factor| {
                let last = factor.rank() - 1;
                let is_on_gpu = matches!(factor.location, Location::Memory(Device::Cuda(_)));
                is_on_gpu && factor.sizes[last] > 1 && factor.stride(last) == 1
            })
    }

    pub fn apply(self, framework: &dyn Framework, x: Named) -> Result<Tensor> {
        let (row, scale) = (&x.sizes[x.rank() - 1..], self.scale.map(|scale| scale.tensor));
        apply!(framework, "aten::rms_norm", x, row, scale, f64::from(self.epsilon))
    }

    pub fn bind(self, submission: &mut Submission) -> Result<RowNorm> {
        if let Some(scale) = self.scale {
            let fits = scale.is_contiguous() && scale.alignment() == MAX_ALIGNMENT;
            submission.stage(RowNorm::SCALE, scale, fits, false)?;
        }
        Ok(RowNorm { epsilon_bits: self.epsilon.to_bits(), has_scale: self.scale.is_some() })
    }
}
