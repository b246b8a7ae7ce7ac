//! `mm`, `addmm` and `_addmm_activation`, with their `out=` and in-place forms.

use std::ops::Range;

use super::operator::{AtenOperator, operand, product};
use crate::Result;
use crate::ops::argument::{Argument, Named, refusal};
use crate::ops::bilinear::{PassTensors, Role};
use crate::ops::framework::{Framework, Tensors, dispatch, first};
use crate::ops::matmul::FusedMatmul;
use crate::ops::operator::{Operation, Operator, OperatorCall};
use crate::ops::steps::{BoundSteps, parse};
use crate::ops::tensor::Tensor;
use crate::problem::{Activation, LayerSteps, MAX_ALIGNMENT};

/// PyTorch checks that a factor fits the tensors' type, and this fits them all.
const MAX_FACTOR: f64 = 65504.0;

const fn matmul(schema: &'static str, body: fn(&OperatorCall) -> Result<Tensors>) -> AtenOperator {
    AtenOperator {
        operator: Operator::new(schema, body),
        is_convolution: false,
        work: |argument| {
            let left = argument("mat1").optional().or(argument("self").optional())?;
            Some(product(left.sizes.iter().chain(argument("mat2").optional()?.sizes.last())))
        },
    }
}

pub static OPERATORS: [AtenOperator; 7] = [
    matmul("mm(self, mat2)", mm),
    matmul("mm.out(self, mat2, out)", mm),
    matmul("addmm(self, mat1, mat2, beta, alpha)", addmm),
    matmul("addmm.out(self, mat1, mat2, beta, alpha, out)", addmm),
    matmul("addmm_(self, mat1, mat2, beta, alpha)", |call| {
        let arguments = call.arguments();
        let (sum, addmm) = (arguments[0], Addmm::of(arguments, Argument::ABSENT)?);
        sum.tensor()?.check_shape("the result", &addmm.sizes())?;
        call.perform(Addmm { out: Some(sum), ..addmm })
    }),
    matmul("_addmm_activation(self, mat1, mat2, beta, alpha, use_gelu)", activated),
    matmul("_addmm_activation.out(self, mat1, mat2, beta, alpha, use_gelu, out)", activated),
];

fn mm(call: &OperatorCall) -> Result<Tensors> {
    let [left, right, out] = call.arguments();
    call.perform(Addmm::plain([left, right], out)?)
}

fn addmm(call: &OperatorCall) -> Result<Tensors> {
    let [arguments @ .., out] = call.arguments::<6>();
    call.perform(Addmm::of(arguments, out)?)
}

fn activated(call: &OperatorCall) -> Result<Tensors> {
    let [arguments @ .., use_gelu, out] = call.arguments::<7>();
    let addmm = Addmm::of(arguments, out)?;
    let activation = match (use_gelu.flag(), addmm.factors[0].is_for_gpu) {
        (false, _) => Activation::Relu,
        // As cuBLAS's epilogue, which PyTorch follows on a GPU.
        (true, true) => Activation::GeluTanh,
        (true, false) => Activation::Gelu,
    };
    call.perform(Addmm { activation, ..addmm })
}

/// `activation(alpha * factors[0] @ factors[1] + beta * addend)`.
struct Addmm<'a> {
    factors: [Named<'a>; 2],
    alpha: f64,
    addend: Option<Named<'a>>,
    beta: f64,
    activation: Activation,
    out: Option<Argument<'a>>,
}

impl<'a> Addmm<'a> {
    fn plain([left, right]: [Argument<'a>; 2], out: Argument<'a>) -> Result<Self> {
        let factors = [operand(left, left)?, operand(right, left)?];
        factors.iter().try_for_each(|factor| factor.check_rank(2..=2, "a matrix").map(drop))?;
        let (activation, out) = (Activation::Identity, (!out.name.is_empty()).then_some(out));
        Ok(Self { factors, alpha: 1.0, addend: None, beta: 0.0, activation, out })
    }

    fn of(arguments: [Argument<'a>; 5], out: Argument<'a>) -> Result<Self> {
        let [addend, left, right, beta, alpha] = arguments;
        let (plain, addend) = (Self::plain([left, right], out)?, operand(addend, left)?);
        let pairs = || addend.sizes.iter().rev().zip(plain.sizes().into_iter().rev());
        if addend.rank() > 2 || pairs().any(|(&own, size)| own != 1 && own != size) {
            let expected = format_args!("a shape that broadcasts to {:?}", plain.sizes());
            return Err(refusal(addend.name, expected, format_args!("{:?}", &addend.sizes[..])));
        }
        let factor = |number: Argument| match number.float() {
            value if number.is_given() && value.abs() <= MAX_FACTOR => Ok(value),
            value => Err(refusal(number.name, "a real number within float16's range", value)),
        };
        // With 0, whether NaN in the factors reaches the result is up to PyTorch's library.
        if factor(alpha)? == 0.0 {
            return Err(refusal(alpha.name, "a number other than 0", 0));
        }
        let (alpha, beta) = (factor(alpha)?, factor(beta)?);
        Ok(Self { alpha, addend: Some(addend).filter(|_| beta != 0.0), beta, ..plain })
    }

    fn sizes(&self) -> [i64; 2] {
        [self.factors[0].sizes[0], self.factors[1].sizes[1]]
    }

    /// `out` must have the result's shape or, as `torch.empty(0)`, no elements.
    fn checked_out(&self) -> Result<Option<Named<'a>>> {
        let Some(out) = self.out.map(Argument::tensor).transpose()? else { return Ok(None) };
        out.check_like(self.factors[0])?;
        if !out.is_empty() {
            out.check_shape("the result", &self.sizes())?;
            if (0..2).any(|dim| out.sizes[dim] > 1 && out.strides[dim] == 0) {
                return Err(refusal(out.name, "an element for each result", "a stride of 0"));
            }
        }
        Ok(Some(out))
    }

    /// Whether a kernel can store its result there.
    fn can_store_in(&self, out: &Tensor) -> bool {
        let own = memory_of(out);
        let is_apart = |read: Range<usize>| read.end <= own.start || own.end <= read.start;
        let mut read = self.factors.iter().chain(&self.addend);
        !out.is_empty()
            && out.is_contiguous()
            && out.alignment() == MAX_ALIGNMENT
            && read.all(|tensor| is_apart(memory_of(tensor)))
    }

    /// `load` reads the addend, if that is no bias.
    fn steps(&self, load: Option<(&str, Named<'a>)>) -> Result<BoundSteps<'a>> {
        let Self { alpha, beta, activation, .. } = *self;
        if alpha == 1.0 && load.is_none() {
            return Ok(BoundSteps::of_layer(LayerSteps { activation, ..Default::default() }, None));
        }
        let scale = |name, by: f64| (by != 1.0).then(|| format!("{name} = mul {name} {by:?};"));
        let mut text = String::from("v = value;");
        text.extend(scale("v", alpha));
        if let Some((load, _)) = load {
            text += &format!("a = {load};{}v = add v a;", scale("a", beta).unwrap_or_default());
        }
        text.extend(
            (activation != Activation::Identity).then(|| format!("v = {} v;", activation.name())),
        );
        let loads = Vec::from_iter(load.map(|(_, addend)| addend));
        Ok(BoundSteps { fusion: parse("alpha", &(text + "return v"))?, loads })
    }
}

impl Operation for Addmm<'_> {
    fn compute(self, framework: &dyn Framework) -> Result<Tensors> {
        let (out, sizes) = (self.checked_out()?, self.sizes());
        let broadcast;
        let (bias, load) = match self.addend.map(|addend| (addend, &addend.tensor.sizes[..])) {
            None => (None, None),
            Some((addend, &[n])) if n == sizes[1] && [self.alpha, self.beta] == [1.0; 2] => {
                (Some(addend), None)
            }
            Some((addend, &[n] | &[1, n])) if n == sizes[1] => {
                (None, Some(("load_channel", addend)))
            }
            Some((addend, own)) if own == sizes => (None, Some(("load", addend))),
            Some((addend, _)) => {
                broadcast = framework.allocate(&sizes, addend.check_type()?, false)?;
                dispatch!(framework, "aten::copy_", &broadcast, addend)?;
                (None, Some(("load", Named { tensor: &broadcast, ..addend })))
            }
        };
        let tensors = PassTensors { bias, ..PassTensors::plain(Role::Input, self.factors) };
        let destination = out.map(|out| out.tensor).filter(|out| self.can_store_in(out));
        let results = FusedMatmul { tensors, steps: &self.steps(load)?, norm: None, destination }
            .compute(framework)?;
        let (Some(out), None) = (out, destination) else { return Ok(results) };
        if out.is_empty() {
            dispatch!(framework, "aten::resize_", out, &sizes[..])?;
        }
        dispatch!(framework, "aten::copy_", out, &first(results)?)
    }
}

/// The addresses from a tensor's first element to just past its last.
fn memory_of(tensor: &Tensor) -> Range<usize> {
    tensor.data..tensor.data.saturating_add(tensor.span_bytes())
}
