//! The operators' framework, made of a frame of the C++ shim.

use std::cell::RefCell;
use std::ptr;
use std::sync::LazyLock;

use super::ffi::{self, Frame, RawFormula, SymbolicOperation};
use super::host::TorchHost;
use super::replay::{Journal, KernelCall};
use super::values::{self, Reference, lend, lend_all, torch_error};
use crate::backend::Invocation;
use crate::ops::{
    self, Arithmetic, CheckedProblem, Formula, Framework, IValue, Operator, Precision, Tensor,
    Tensors,
};
use crate::problem::DType;
use crate::{Result, registry};

/// NVIDIA's libraries never use TF32 when this variable is 0, whatever the program has asked for.
static TF32_IS_OVERRIDDEN: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NVIDIA_TF32_OVERRIDE").is_some_and(|value| value == "0"));

pub struct Libtorch<'a> {
    pub frame: &'a Frame,
    /// The operator and its arguments. A backward pass has none.
    pub call: Option<(&'a Operator, &'a [IValue<'a>])>,
    /// Whether PyTorch's and Naiad's switches for tuning, and the carve-out, are followed.
    pub may_tune: bool,
    pub journal: Option<&'a RefCell<Journal>>,
}

impl<'a> Libtorch<'a> {
    pub fn without_call(frame: &'a Frame) -> Self {
        Self { frame, call: None, may_tune: true, journal: None }
    }

    /// As [`KernelCall::replay`].
    #[inline]
    pub fn replay(&self, call: &KernelCall) -> Result<Option<Tensors>> {
        call.replay(self, |sizes, dtype, channels_last| {
            let tensor = self.allocate(sizes, dtype, channels_last)?;
            let address = tensor.data;
            Ok((tensor, address))
        })
    }

    fn note(&self, write: impl FnOnce(&mut Journal)) {
        if let Some(journal) = self.journal {
            write(&mut journal.borrow_mut());
        }
    }
}

impl Framework for Libtorch<'_> {
    fn dispatch(&self, name: &'static str, arguments: &[IValue]) -> Result<Tensors> {
        self.note(|journal| journal.has_dispatched = true);
        let results = values::dispatch(self.frame, name, arguments)?;
        // SAFETY: each carries a reference.
        unsafe { values::take(self.frame, results) }
    }

    fn is_symbolic(&self) -> bool {
        ffi::is_symbolic(self.frame)
    }

    fn calculate_symbolic(&self, operation: Arithmetic, a: i64, b: i64) -> Result<i64> {
        let operation = match operation {
            Arithmetic::Add => SymbolicOperation::Add,
            Arithmetic::Mul => SymbolicOperation::Mul,
            Arithmetic::FloorDiv => SymbolicOperation::FloorDiv,
        };
        ffi::calculate(self.frame, operation, a, b).map_err(torch_error)
    }

    fn allocate(&self, sizes: &[i64], dtype: DType, channels_last: bool) -> Result<Tensor> {
        let tensor =
            Reference::allocate(self.frame, sizes, dtype, channels_last)?.describe(self.frame)?;
        self.note(|it| it.allocations.push((tensor.data, (sizes.into(), dtype, channels_last))));
        Ok(tensor)
    }

    fn precision(&self) -> Result<Precision> {
        let switches = ffi::switches(self.frame).map_err(torch_error)?;
        Ok(Precision {
            conv_tf32: switches.conv_tf32 && !*TF32_IS_OVERRIDDEN,
            matmul_tf32: switches.matmul_tf32 && !*TF32_IS_OVERRIDDEN,
            deterministic: switches.deterministic,
        })
    }

    fn run(&self, job: CheckedProblem) -> Result<()> {
        self.note(|journal| journal.runs.push((job.device, *job.problem, *job.operands)));
        let upcoming = || {
            let (Some((operator, values)), Ok(precision)) = (self.call, self.precision()) else {
                return Vec::new();
            };
            let problems = ops::forecast(operator, values, precision).into_iter();
            problems.skip_while(|problem| problem != job.problem).skip(1).collect()
        };
        let mut host = TorchHost::new(self.frame, &upcoming)?;
        // A call that must not wait keeps the plan that was compiled and timed for it.
        if self.may_tune {
            host.carve_out = ffi::carve_out();
        }
        // SAFETY: a job's operands lie as its problem says, and the frame is on their device.
        let call = unsafe { Invocation::new(job.problem, job.operands, &host) };
        registry::run(job.device, call, self.may_tune && (ffi::tunes() || registry::autotunes()))
    }

    fn redispatch(&self, stand_in: Option<&'static str>) -> Result<Tensors> {
        if let Some((own, values)) = self.call.filter(|_| ffi::is_kernel(self.frame)) {
            let operator = stand_in.and_then(ops::operator_named).unwrap_or(own);
            let head = KernelCall::head(self.precision()?, ptr::from_ref(operator).addr() as i64);
            let call = KernelCall::of_read(head, values);
            if let Some(results) = self.replay(&call)? {
                return Ok(results);
            }
            ffi::stay_below_autograd(self.frame, true);
            let results = call.record(|journal| {
                operator.invoke(&Libtorch { journal: Some(journal), ..*self }, values, false)
            });
            ffi::stay_below_autograd(self.frame, false);
            return results;
        }
        let results =
            ffi::redispatch(self.frame, stand_in.unwrap_or_default()).map_err(torch_error)?;
        // SAFETY: each carries a reference.
        unsafe { values::take(self.frame, results) }
    }

    fn attach(
        &self,
        name: &'static str,
        formula: Formula,
        results: &[Option<Tensor>],
    ) -> Result<()> {
        let (formula, results) =
            (Box::new(RawFormula(formula)), lend_all(results.iter().map(Option::as_ref)));
        // SAFETY: the tensors are borrowed for the whole call.
        unsafe { ffi::attach(self.frame, name, formula, &results) }.map_err(torch_error)
    }

    fn save(&self, tensors: &[Option<&Tensor>]) -> Result<()> {
        // SAFETY: the tensors are borrowed for the whole call.
        unsafe { ffi::save(self.frame, &lend_all(tensors.iter().copied())) }.map_err(torch_error)
    }

    fn set_tangent(&self, result: &Tensor, tangent: &Tensor) -> Result<()> {
        // SAFETY: the tensors are borrowed for the whole call.
        unsafe { ffi::set_tangent(lend(Some(result)), lend(Some(tangent))) }.map_err(torch_error)
    }
}
