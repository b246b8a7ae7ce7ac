//! Steps with no product.

use super::argument::{Argument, Named, refusal};
use super::framework::{Framework, Tensors};
use super::operator::{Operation, Operator, OperatorCall};
use super::steps::{BoundSteps, Domain};
use super::submission::{Submission, numerics};
use crate::Result;
use crate::problem::{DenseShape, Extent, Fusion, Operand, PointwiseProblem, Problem};

pub static OPERATORS: [Operator; 2] = [
    Operator::new(
        "_pointwise(Tensor like, int channel_dim, str steps, Tensor[] tensors) -> Tensor[]",
        |call| {
            let flaw = |fusion: &Fusion| fusion.is_gated().then_some("steps with no `up`");
            call.perform(FusedPointwise::of(call, flaw)?)
        },
    )
    .without_autocast(),
    Operator::new(
        "_pointwise_(Tensor(a!) x, int channel_dim, str steps, Tensor[] tensors) -> ()",
        |call| {
            let flaw = |it: &Fusion| {
                let maps_value = it.reads_value() && it.returned().is_some() && !it.is_gated();
                let suits = maps_value && !it.tensors().iter().any(|tensor| tensor.is_written);
                (!suits).then_some("steps with a value and a return, and no `up`, store or sum")
            };
            call.perform(InPlace(FusedPointwise::of(call, flaw)?))
        },
    )
    .without_autocast(),
];

fn domain_of(like: Named, channel_dim: Argument) -> Result<Domain> {
    let dtype = like.check_type()?;
    let last = like.check_rank(1..=usize::MAX, "with channels")? - 1;
    let channel_dim = match channel_dim.int() {
        1 if last >= 1 => 1,
        given if given == -1 || given == last as i64 => last,
        other => return Err(refusal(channel_dim.name, "1 or the last dimension", other)),
    };
    let channels_last = channel_dim == 1 && like.has_adjacent_channels();
    Ok(Domain {
        sizes: like.sizes.clone(),
        dtype,
        channel_dim,
        channels_last,
        has_images: last > 1,
    })
}

pub struct FusedPointwise<'a> {
    /// The steps' value.
    pub like: Named<'a>,
    pub domain: Domain,
    pub steps: BoundSteps<'a>,
}

impl<'a> FusedPointwise<'a> {
    fn of(call: &OperatorCall<'a>, flaw: fn(&Fusion) -> Option<&'static str>) -> Result<Self> {
        let [like, channel_dim, steps, tensors] = call.arguments();
        let steps = BoundSteps::of_arguments([steps, tensors], flaw)?;
        let like = like.tensor()?;
        Ok(Self { like, domain: domain_of(like, channel_dim)?, steps })
    }

    /// Gives a submission if there is anything to compute.
    fn check<'f>(&self, framework: &'f dyn Framework) -> Result<Option<Submission<'f>>> {
        if !framework.is_symbolic() {
            self.like.check_extent()?;
        }
        self.steps.check(framework, &self.domain, self.like)?;
        Ok(Submission::on_device_of(&self.like, framework).filter(|_| !self.domain.is_empty()))
    }

    /// `submission` has the value and what the steps return.
    fn run(&self, mut submission: Submission, results: &Tensors, in_place: bool) -> Result<()> {
        let (Self { domain, steps, .. }, framework) = (self, submission.framework);
        let fusion = steps.bind(&mut submission, Operand::Epilogue, domain, results)?;
        let mut shape = domain.dense_shape();
        if shape.channels_last && !fusion.has_extent(Extent::Image) {
            // A kernel divides one long run more evenly than many short ones.
            shape = DenseShape { images: 1, pixels: shape.images * shape.pixels, ..shape };
        }
        let numerics = numerics(domain.dtype, false, framework.precision()?.deterministic);
        submission.run(&Problem::Pointwise(PointwiseProblem { numerics, shape, fusion, in_place }))
    }
}

impl Operation for FusedPointwise<'_> {
    fn compute(self, framework: &dyn Framework) -> Result<Tensors> {
        let Self { like, ref domain, ref steps } = self;
        let submission = self.check(framework)?;
        let results = steps.allocate(framework, domain)?;
        let Some(mut submission) = submission else { return Ok(results) };

        if steps.fusion.reads_value() {
            domain.stage(&mut submission, Operand::Input, like)?;
        }
        if let (Some(_), Some(result)) = (steps.fusion.returned(), &results[0]) {
            submission.pass(Operand::Output, result);
        }
        self.run(submission, &results, false)?;
        Ok(results)
    }
}

/// What the steps return replaces their value.
struct InPlace<'a>(FusedPointwise<'a>);

impl Operation for InPlace<'_> {
    fn compute(self, framework: &dyn Framework) -> Result<Tensors> {
        let FusedPointwise { like: x, ref domain, ref steps } = self.0;
        let none = Tensors::new();
        let Some(mut submission) = self.0.check(framework)? else { return Ok(none) };
        if domain.gap_of(&x) != Some(0) {
            let layout = format_args!("strides {:?}, aligned to {}", &x.strides[..], x.alignment());
            return Err(refusal(x.name, "a dense tensor that is aligned to 16 bytes", layout));
        }
        let overlaps =
            |it: &&Named| it.data < x.data + x.span_bytes() && x.data < it.data + it.span_bytes();
        if let Some(load) = steps.loads.iter().find(overlaps) {
            return Err(refusal(load.name, "memory apart from that of x", "an overlap"));
        }
        submission.pass(Operand::Output, &x);
        self.0.run(submission, &none, true)?;
        Ok(none)
    }
}
