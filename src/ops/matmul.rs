//! `linear`, `gated_proj`, and the two products of their backward passes.

use super::argument::{Argument, MAX_SIZE, Named, check_limits, refusal};
use super::aten::result_gives_derivative;
use super::bilinear::{PassTensors, Passes, Role};
use super::framework::{Framework, Tensors, apply, present};
use super::operator::{Operation, Operator, OperatorCall};
use super::rms_norm::RmsNorm;
use super::steps::{BoundSteps, Domain};
use super::submission::{Submission, numerics, zeros};
use super::tensor::{Dims, Tensor};
use crate::Result;
use crate::problem::{
    Activation, DType, LayerSteps, MatmulProblem, MatrixLayout, Operand, Problem,
};

pub static OPERATORS: [Operator; 7] = [
    Operator::new(
        "linear(Tensor x, Tensor weight, Tensor? bias=None, str activation=\"identity\", \
         Tensor? residual=None) -> Tensor",
        |call| linear(call, false),
    ),
    Operator::new(
        "gated_proj(Tensor x, Tensor w1, Tensor w2, str activation=\"silu\", Tensor? b1=None, \
         Tensor? b2=None) -> Tensor",
        |call| gated_proj(call, false),
    ),
    // These two also return the products with their biases, for a backward pass.
    Operator::new(
        "_linear_saving(Tensor x, Tensor weight, Tensor? bias, str activation, \
         Tensor? residual=None) -> (Tensor, Tensor)",
        |call| linear(call, true),
    )
    .serving("linear"),
    Operator::new(
        "_gated_proj_saving(Tensor x, Tensor w1, Tensor w2, str activation, Tensor? b1, \
         Tensor? b2) -> (Tensor, Tensor, Tensor)",
        |call| gated_proj(call, true),
    )
    .serving("gated_proj"),
    Operator::new("_linear_input_grad(Tensor grad_output, Tensor weight) -> Tensor", |call| {
        gradient(call, Role::Input)
    }),
    Operator::new("_linear_weight_grad(Tensor x, Tensor grad_output) -> Tensor", |call| {
        gradient(call, Role::Weight)
    }),
    Operator::new(
        "_fused_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? up_weight, Tensor? up_bias, \
         str steps, Tensor[] tensors, float? rms_eps=None, Tensor? rms_weight=None) -> Tensor[]",
        fused_linear,
    )
    .without_autocast(),
];

fn linear(call: &OperatorCall, saves_products: bool) -> Result<Tensors> {
    let [x, weight, bias, activation, residual] = call.arguments();
    let tensors = PassTensors { residual: residual.optional(), ..forward(x, weight, bias)? };
    call.perform(MatmulLayer { tensors, activation: activation.activation()?, saves_products })
}

fn gated_proj(call: &OperatorCall, saves_products: bool) -> Result<Tensors> {
    let [x, w1, w2, activation, b1, b2] = call.arguments();
    let tensors =
        PassTensors { up_weight: Some(w2.tensor()?), up_bias: b2.bias(), ..forward(x, w1, b1)? };
    call.perform(MatmulLayer { tensors, activation: activation.activation()?, saves_products })
}

fn gradient(call: &OperatorCall, computed: Role) -> Result<Tensors> {
    let [first, second] = call.arguments();
    let tensors = PassTensors::plain(computed, [first.tensor()?, second.tensor()?]);
    call.perform(MatmulLayer { tensors, activation: Activation::Identity, saves_products: false })
}

fn fused_linear(call: &OperatorCall) -> Result<Tensors> {
    let [x, weight, bias, up_weight, up_bias, steps, loads, eps, scale] = call.arguments();
    let (up_weight, up_bias) = (up_weight.optional(), up_bias.bias());
    if let (None, Some(bias)) = (up_weight, up_bias) {
        return Err(refusal(bias.name, "none, as there is no up_weight", "a tensor"));
    }
    let steps =
        &BoundSteps::of_arguments([steps, loads], |it| it.flaw_as_epilogue(up_weight.is_some()))?;
    call.perform(FusedMatmul {
        tensors: PassTensors { up_weight, up_bias, ..forward(x, weight, bias)? },
        steps,
        norm: RmsNorm::of_arguments([eps, scale], x.tensor()?)?,
        destination: None,
    })
}

fn forward<'a>(
    x: Argument<'a>,
    weight: Argument<'a>,
    bias: Argument<'a>,
) -> Result<PassTensors<'a>> {
    let plain = PassTensors::plain(Role::Output, [x.tensor()?, weight.tensor()?]);
    Ok(PassTensors { bias: bias.bias(), ..plain })
}

/// A product whose steps have derivatives.
struct MatmulLayer<'a> {
    tensors: PassTensors<'a>,
    activation: Activation,
    saves_products: bool,
}

impl Operation for MatmulLayer<'_> {
    fn compute(self, framework: &dyn Framework) -> Result<Tensors> {
        let Self { tensors, activation, saves_products } = self;
        let gated = tensors.up_weight.is_some();
        let layer = LayerSteps { activation, gated, saves_products, ..Default::default() };
        let steps = &BoundSteps::of_layer(layer, tensors.residual);
        FusedMatmul { tensors, steps, norm: None, destination: None }.compute(framework)
    }

    fn differentiate(self, framework: &dyn Framework) -> Result<Tensors> {
        let Self { tensors, activation, saves_products } = self;
        let is_gated = tensors.up_weight.is_some();
        let saving = if is_gated { "triton::_gated_proj_saving" } else { "triton::_linear_saving" };
        let must_save = !saves_products && (is_gated || !result_gives_derivative(activation));
        let mut results = framework.redispatch(must_save.then_some(saving))?;
        tensors.differentiate(framework, MatmulPasses { is_gated }, activation, &results)?;
        if must_save {
            results.truncate(1);
        }
        Ok(results)
    }
}

#[derive(Clone)]
struct MatmulPasses {
    is_gated: bool,
}

impl Passes for MatmulPasses {
    fn name(&self) -> &'static str {
        if self.is_gated { "NaiadGatedProjBackward" } else { "NaiadLinearBackward" }
    }

    fn channel_dim(&self, rank: usize) -> usize {
        rank - 1
    }

    fn compute(&self, framework: &dyn Framework, role: Role, of: [&Tensor; 2]) -> Result<Tensor> {
        let name = match role {
            Role::Input => "triton::_linear_input_grad",
            Role::Weight => "triton::_linear_weight_grad",
            Role::Output => "triton::linear",
        };
        apply!(framework, name, of[0], of[1])
    }
}

/// A product with any steps.
pub struct FusedMatmul<'a> {
    pub tensors: PassTensors<'a>,
    pub steps: &'a BoundSteps<'a>,
    /// Of `x`, in a forward product.
    pub norm: Option<RmsNorm<'a>>,
    /// For steps with one result: a tensor that lies as a new one would, apart from all that is read.
    pub destination: Option<&'a Tensor>,
}

impl<'a> FusedMatmul<'a> {
    /// The tensors that give the result its rows, and its columns.
    fn sides(&self) -> [Named<'a>; 2] {
        let [first, second] = self.tensors.factors;
        if self.tensors.computed == Role::Weight { [second, first] } else { [first, second] }
    }

    /// The checks that read no size.
    fn check_form(&self) -> Result<DType> {
        let PassTensors { computed, factors, bias, residual, up_weight, up_bias } = self.tensors;
        let [left, _] = self.sides();
        let dtype = left.check_type()?;
        let weights = up_weight.map(|weight| (weight, Role::Weight));
        for (factor, role) in factors.into_iter().zip(computed.factors()).chain(weights) {
            factor.check_like(left)?;
            match role {
                Role::Input => factor.check_rank(1..=usize::MAX, "[..., K]"),
                Role::Weight => factor.check_rank(2..=2, "[N, K]"),
                Role::Output => factor.check_rank(1..=usize::MAX, "[..., N]"),
            }?;
        }
        bias.into_iter().chain(up_bias).try_for_each(|bias| bias.check_bias_form(left))?;
        residual.map_or(Ok(()), |residual| residual.check_like(left))?;
        Ok(dtype)
    }

    fn result_sizes(&self) -> Dims {
        let [left, right] = self.sides();
        let with_columns = |columns| leading(&left).iter().copied().chain([columns]).collect();
        match self.tensors.computed {
            Role::Output => with_columns(right.sizes[0]),
            Role::Input => with_columns(right.sizes[1]),
            Role::Weight => [last(&left), last(&right)][..].into(),
        }
    }

    /// Checks the sizes against each other and against the limits, and gives the length of each sum.
    fn check_sizes(&self, result: &[i64]) -> Result<i64> {
        let PassTensors { computed, bias, up_weight, up_bias, .. } = self.tensors;
        let [left, right] = self.sides();
        left.check_extent()?;
        right.check_extent()?;
        let left_rows = leading(&left).iter().product();
        if left_rows > MAX_SIZE {
            return Err(refusal(left.name, "at most 2^31 - 1 rows", left_rows));
        }
        let mismatch = |what: String| {
            let expected = format!("{what}, to fit {} {:?}", right.name, &right.sizes[..]);
            refusal(left.name, expected, format_args!("{:?}", &left.sizes[..]))
        };
        let depth = match computed {
            Role::Output => right.sizes[1],
            Role::Input => right.sizes[0],
            Role::Weight => left_rows,
        };
        if computed == Role::Weight && leading(&left) != leading(&right) {
            return Err(mismatch(format!("the leading sizes {:?}", leading(&right))));
        } else if computed != Role::Weight && last(&left) != depth {
            return Err(mismatch(format!("a last size of {depth}")));
        }
        up_weight.map_or(Ok(()), |up| up.check_shape(right.name, &right.sizes))?;
        let columns = result[result.len() - 1];
        bias.into_iter().chain(up_bias).try_for_each(|bias| bias.check_length(columns))?;
        self.norm.map_or(Ok(()), |norm| norm.check_depth(depth))?;
        check_limits(right.name, "a result", result)?;
        Ok(depth)
    }
}

impl Operation for FusedMatmul<'_> {
    fn compute(self, framework: &dyn Framework) -> Result<Tensors> {
        let PassTensors { computed, bias, up_weight, up_bias, .. } = self.tensors;
        let [left, right] = self.sides();
        let (dtype, sizes) = (self.check_form()?, self.result_sizes());
        let depth = if framework.is_symbolic() { 0 } else { self.check_sizes(&sizes)? as usize };
        let channel_dim = sizes.len() - 1;
        let domain = Domain { sizes, dtype, channel_dim, channels_last: false, has_images: false };
        self.steps.check(framework, &domain, left)?;
        let results = match self.destination {
            Some(destination) => vec![Some(destination.clone())],
            None => self.steps.allocate(framework, &domain)?,
        };
        let submission = Submission::on_device_of(&left, framework).filter(|_| !domain.is_empty());
        let Some(mut submission) = submission else { return Ok(results) };

        let shape = domain.dense_shape();
        let (rows, columns) = (shape.pixels, shape.channels);
        let factors = [left, right].into_iter().chain(up_weight);
        if let Some(norm) = self.norm.filter(|norm| !norm.rides_with(rows, factors)) {
            let normalised = norm.apply(framework, left)?;
            let factors = [Named { tensor: &normalised, ..left }, right];
            let tensors = PassTensors { factors, ..self.tensors };
            return FusedMatmul { tensors, norm: None, ..self }.compute(framework);
        }
        // A sum over nothing is the sum over one zero.
        let zero = (depth == 0).then(|| zeros(framework, &[rows.max(columns) as i64], dtype));
        let zero = zero.transpose()?;
        let mut layout_of = |operand, factor: Named, is_transposed: bool| -> Result<_> {
            if let Some(zero) = &zero {
                submission.pass(operand, zero);
                let outer = if operand == Operand::Input { rows } else { columns };
                let (outer_stride, alignment) = (usize::from(outer > 1), zero.alignment());
                return Ok(MatrixLayout { outer_stride, depth_stride: 0, alignment });
            }
            let passed = submission.stage(operand, factor, factor.row_stride().is_some(), false)?;
            let mut strides = [passed.row_stride().unwrap_or(0), passed.stride(passed.rank() - 1)];
            strides.rotate_left(usize::from(is_transposed));
            let [outer_stride, depth_stride] = strides;
            Ok(MatrixLayout { outer_stride, depth_stride, alignment: passed.alignment() })
        };
        let precision = framework.precision()?;
        let problem = MatmulProblem {
            numerics: numerics(dtype, precision.matmul_tf32, precision.deterministic),
            rows,
            columns,
            depth: depth.max(1),
            input: layout_of(Operand::Input, left, computed == Role::Weight)?,
            weight: layout_of(Operand::Weight, right, computed != Role::Output)?,
            up_weight: up_weight.map(|up| layout_of(Operand::UpWeight, up, false)).transpose()?,
            has_bias: bias.is_some(),
            has_up_bias: up_bias.is_some(),
            epilogue: self.steps.bind(&mut submission, Operand::Epilogue, &domain, &results)?,
            row_norm: self.norm.map(|norm| norm.bind(&mut submission)).transpose()?,
        };
        submission.stage_vector(Operand::Bias, bias)?;
        submission.stage_vector(Operand::UpBias, up_bias)?;
        submission.pass(Operand::Output, present(&results[0])?);
        submission.run(&Problem::Matmul(problem))?;
        Ok(results)
    }
}

fn leading(tensor: &Tensor) -> &[i64] {
    &tensor.sizes[..tensor.rank() - 1]
}

fn last(tensor: &Tensor) -> i64 {
    tensor.sizes[tensor.rank() - 1]
}
