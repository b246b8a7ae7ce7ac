//! Decides where each of a problem's fusions runs.

use super::pointwise::{PointwisePass, flat};
use super::routine::{Bindings, Routine};
use crate::problem::{ConvPass, Extent, Fusion, Operand, PointwiseProblem, Problem};

/// A problem's routines, in the order in which they run.
#[derive(Debug, Default)]
pub struct FusedStages {
    /// From a convolution's source to whatever the caller puts in the place of its result.
    pub prologue: Option<PointwisePass>,
    /// The epilogue, in place on zeros, for the results of a data gradient that no tap reaches.
    pub unreached: Option<PointwisePass>,
    /// On each block of finished sums. It ends in the result.
    pub epilogue: Routine,
    /// Whether that does no more than add any biases and store.
    pub adds_only_biases: bool,
    /// The [`DenseShape::period`] of the result.
    pub period: usize,
    /// Steps that have no product, or that need whole images of its result.
    pub last: Option<PointwisePass>,
}

impl FusedStages {
    pub fn new(problem: &Problem) -> Self {
        let (dtype, result) = (problem.numerics().dtype, problem.result());
        let on = Bindings { dtype, result, side: &Operand::Epilogue };
        let (biases, elements) = match problem {
            Problem::Conv(conv) => {
                (vec![conv.has_bias.then_some(Operand::Bias)], conv.span(result))
            }
            Problem::Matmul(matmul) => {
                let up_bias = matmul.has_up_bias.then_some(Operand::UpBias);
                let biases = [matmul.has_bias.then_some(Operand::Bias), up_bias];
                (biases[..matmul.products()].to_vec(), matmul.span(result))
            }
            Problem::Pointwise(pointwise @ PointwiseProblem { shape, fusion, .. }) => {
                let routine = Routine::over_tensor(fusion, pointwise.value(), &on);
                return Self { last: Some(PointwisePass::new(routine, *shape)), ..Self::default() };
            }
        };
        let (fusion, shape) =
            (problem.epilogue(), problem.result_shape().unwrap_or(flat(elements)));
        let in_place = || PointwisePass::new(Routine::over_tensor(&fusion, result, &on), shape);
        let is_deferred = fusion.has_sums() || fusion.has_extent(Extent::Image);
        let fused = if is_deferred { Fusion::default() } else { fusion };
        let mut stages = Self {
            epilogue: Routine::after_products(&fused, &biases, &on),
            adds_only_biases: fused.is_plain(),
            period: shape.period(),
            last: is_deferred.then(in_place),
            ..Self::default()
        };
        if let Problem::Conv(conv) = problem {
            let shape = conv.dense_shape(conv.source()).filter(|_| !conv.prologue.is_plain());
            let on = Bindings { side: &Operand::Prologue, ..on };
            stages.prologue = shape.map(|shape| {
                PointwisePass::new(Routine::over_tensor(&conv.prologue, conv.source(), &on), shape)
            });
            stages.unreached =
                (conv.pass == ConvPass::InputGrad && !fused.is_plain()).then(in_place);
        }
        stages
    }
}
