//! An operator, and a call of one.

use std::sync::OnceLock;

use super::argument::Argument;
use super::framework::{Framework, IValue, Tensors};
use crate::{Error, Result};

/// All that libtorch is told of an operator.
pub struct Operator {
    /// Without the namespace. The first argument is a tensor, on whose device the kernel runs.
    pub schema: &'static str,
    /// What its errors call it, where that is the public operator that it serves.
    pub reported_as: Option<&'static str>,
    /// Tensor arguments that never enter the result.
    pub unused: &'static [&'static str],
    /// Tensor arguments that autocast leaves alone, unless it leaves all.
    pub uncast: Option<&'static [&'static str]>,
    /// Reads the arguments into an [`Operation`], and hands that to [`OperatorCall::perform`].
    body: fn(&OperatorCall) -> Result<Tensors>,
    arguments: OnceLock<Vec<&'static str>>,
}

impl Operator {
    /// Arguments of these names stand for none when they have no elements.
    pub const BIASES: &[&str] = &["bias", "up_bias", "b1", "b2"];

    pub const fn new(schema: &'static str, body: fn(&OperatorCall) -> Result<Tensors>) -> Self {
        let arguments = OnceLock::new();
        Self { schema, reported_as: None, unused: &[], uncast: Some(&[]), body, arguments }
    }

    pub const fn serving(mut self, public_operator: &'static str) -> Self {
        self.reported_as = Some(public_operator);
        self
    }

    pub const fn ignoring(mut self, arguments: &'static [&'static str]) -> Self {
        self.unused = arguments;
        self
    }

    pub const fn never_casting(mut self, arguments: &'static [&'static str]) -> Self {
        self.uncast = Some(arguments);
        self
    }

    pub const fn without_autocast(mut self) -> Self {
        self.uncast = None;
        self
    }

    pub fn name(&self) -> &'static str {
        self.schema.split_once('(').map_or(self.schema, |(name, _)| name)
    }

    /// The names of its arguments.
    pub fn arguments(&self) -> &[&'static str] {
        self.arguments.get_or_init(|| {
            let head = self.schema.split(" ->").next().unwrap_or_default();
            let declarations = head[self.name().len()..].trim_matches(['(', ')']);
            let without_defaults = declarations.split(',').filter_map(|it| it.split('=').next());
            without_defaults.filter_map(|it| it.split_whitespace().last()).collect()
        })
    }

    /// Carries out a call as autograd's kernel if it `differentiates`, and otherwise as the device's.
    pub fn invoke(
        &self,
        framework: &dyn Framework,
        values: &[IValue],
        differentiates: bool,
    ) -> Result<Tensors> {
        (self.body)(&OperatorCall { operator: self, framework, values, differentiates })
    }
}

/// The work of a call, with its arguments.
pub trait Operation: Sized {
    /// Checks the arguments, allocates the results and, unless they are meta tensors, computes them.
    fn compute(self, framework: &dyn Framework) -> Result<Tensors>;

    /// Gives the results with their history and tangents. Called only when an argument has either.
    fn differentiate(self, _: &dyn Framework) -> Result<Tensors> {
        Err(Error::Request("it has no derivatives, but a tensor requires them".into()))
    }
}

/// A call of an operator.
pub struct OperatorCall<'a> {
    operator: &'a Operator,
    framework: &'a dyn Framework,
    values: &'a [IValue<'a>],
    differentiates: bool,
}

impl<'a> OperatorCall<'a> {
    /// The schema's arguments, and then absent ones.
    pub fn arguments<const N: usize>(&self) -> [Argument<'a>; N] {
        let names = self.operator.arguments();
        std::array::from_fn(|place| match (names.get(place), self.values.get(place)) {
            (Some(name), Some(value)) => Argument { name, place, value },
            _ => Argument::ABSENT,
        })
    }

    pub fn perform(&self, operation: impl Operation) -> Result<Tensors> {
        if self.differentiates {
            operation.differentiate(self.framework)
        } else {
            operation.compute(self.framework)
        }
    }
}
