//! The short way for a warm call of an operator's kernel, or of one that stands in for PyTorch's.
//!
//! Most calls check their arguments, allocate their results and run their problems, and all of that
//! follows from the call's signature. So a thread notes it once, and then only repeats it.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use tinyvec::TinyVec;

use super::ffi::{self, Frame, RawValue};
use super::signature::{Signature, sign, sign_read};
use crate::Result;
use crate::backend::Operands;
use crate::ops::{CheckedProblem, Dims, Framework, IValue, Precision, Tensor, Tensors};
use crate::problem::{DType, Operand, Problem};
use crate::registry::Device;

const MAX_REPLAYS: usize = 2048;

thread_local!(static REPLAYS: RefCell<HashMap<Box<[i64]>, Rc<Replay>>> = RefCell::default());

/// What a kernel has asked of libtorch.
#[derive(Default)]
pub struct Journal {
    /// Each tensor's address, with the arguments that made it.
    pub allocations: Vec<(usize, (Dims, DType, bool))>,
    pub runs: Vec<(Device, Problem, Operands)>,
    pub has_dispatched: bool,
}

/// A call, as far as a replay needs it.
pub struct KernelCall {
    signature: Signature,
    /// The address of each tensor among the arguments, and the bytes of storage from there on.
    memory: TinyVec<[(usize, usize); 16]>,
}

struct Replay {
    /// The arguments of [`Framework::allocate`] for each result that there is.
    results: Vec<Option<(Dims, DType, bool)>>,
    runs: Vec<Rerun>,
}

struct Rerun {
    device: Device,
    problem: Problem,
    /// Each operand's place among the arguments' tensors and then the results, and its bytes.
    operands: Vec<(Operand, usize, usize)>,
}

impl KernelCall {
    /// The first word of a signature. `operator` is any number that no other operator is given.
    #[inline]
    pub fn head(precision: Precision, operator: i64) -> i64 {
        let flags = [precision.conv_tf32, precision.matmul_tf32, precision.deterministic];
        flags.into_iter().fold(operator, |it, flag| it << 1 | i64::from(flag))
    }

    /// `settings` starts with the [`head`](Self::head), and has all else that the call depends on.
    ///
    /// # Safety
    /// The arguments' tensors must be live, and the frame on their device.
    #[inline]
    pub unsafe fn of_raw(settings: &[i64], frame: &Frame, arguments: &[RawValue]) -> Result<Self> {
        let mut call = Self::new(settings);
        let note = |view: &ffi::TensorView| call.memory.push((view.data, view.capacity));
        // SAFETY: passed on to the caller.
        unsafe { sign(frame, arguments, &mut call.signature, note) }?;
        Ok(call)
    }

    /// For arguments that autograd has had read, in a kernel's frame.
    #[inline]
    pub fn of_read(head: i64, arguments: &[IValue]) -> Self {
        let mut call = Self::new(&[head]);
        sign_read(arguments, &mut call.signature, |it| call.memory.push((it.data, it.capacity)));
        call
    }

    #[inline]
    fn new(settings: &[i64]) -> Self {
        let mut call = Self { signature: Signature::new(), memory: TinyVec::new() };
        call.signature.extend_from_slice(settings);
        call
    }

    #[inline]
    pub fn signature(&self) -> &[i64] {
        &self.signature
    }

    /// The results, if an earlier call has shown the way. `allocate` gives each with its address.
    #[inline]
    pub fn replay<T>(
        &self,
        framework: &impl Framework,
        allocate: impl Fn(&[i64], DType, bool) -> Result<(T, usize)>,
    ) -> Result<Option<Vec<Option<T>>>> {
        // A thread that is ending has none.
        let known = REPLAYS.try_with(|all| all.borrow().get(&self.signature[..]).cloned());
        let Ok(Some(replay)) = known else { return Ok(None) };
        // Storage can shrink under its tensor. The long way says so.
        let is_held = |&(_, place, bytes): &(_, usize, _)| {
            self.memory.get(place).is_none_or(|it| bytes <= it.1)
        };
        if !replay.runs.iter().flat_map(|run| &run.operands).all(is_held) {
            return Ok(None);
        }
        let mut addresses: TinyVec<[usize; 16]> = self.memory.iter().map(|it| it.0).collect();
        let mut results = Vec::with_capacity(replay.results.len());
        for form in &replay.results {
            let made = form.as_ref().map(|(sizes, dtype, layout)| allocate(sizes, *dtype, *layout));
            let (result, address) = made.transpose()?.unzip();
            results.push(result);
            addresses.extend(address);
        }
        for Rerun { device, problem, operands: places } in &replay.runs {
            let mut operands = Operands::default();
            for &(operand, place, _) in places {
                operands[operand] = addresses[place] as *mut _;
            }
            framework.run(CheckedProblem { device: *device, problem, operands: &operands })?;
        }
        Ok(Some(results))
    }

    /// Takes the long way, and keeps it if it was only to allocate the results and run problems.
    pub fn record(
        &self,
        invoke: impl FnOnce(&RefCell<Journal>) -> Result<Tensors>,
    ) -> Result<Tensors> {
        let journal = RefCell::default();
        let results = invoke(&journal)?;
        if let Some(replay) = self.replay_of(journal.into_inner(), &results) {
            let _ = REPLAYS.try_with(|all| {
                let mut all = all.borrow_mut();
                if all.len() >= MAX_REPLAYS {
                    all.clear();
                }
                all.insert(self.signature[..].into(), Rc::new(replay));
            });
        }
        Ok(results)
    }

    fn replay_of(&self, journal: Journal, results: &[Option<Tensor>]) -> Option<Replay> {
        let Journal { allocations, runs, has_dispatched: false } = journal else { return None };
        let allocated = allocations.iter().map(|(address, _)| *address);
        // A call that allocates nothing writes to an argument, and must look for overlaps each time.
        let is_pure = !runs.is_empty() && !allocations.is_empty();
        if !is_pure || !results.iter().flatten().map(|it| it.data).eq(allocated.clone()) {
            return None;
        }
        let addresses = Vec::from_iter(self.memory.iter().map(|it| it.0).chain(allocated));
        let runs =
            runs.into_iter().map(|run| Rerun::among(&addresses, run)).collect::<Option<_>>()?;
        let mut forms = allocations.into_iter().map(|(_, form)| form);
        let results = results.iter().map(|it| it.as_ref().and_then(|_| forms.next())).collect();
        Some(Replay { results, runs })
    }
}

impl Rerun {
    fn among(
        addresses: &[usize],
        (device, problem, operands): (Device, Problem, Operands),
    ) -> Option<Self> {
        let placed = problem.tensors().into_iter().map(|tensor| {
            let address = operands[tensor.operand].addr();
            let mut places = addresses.iter().enumerate().filter(|&(_, &it)| it == address);
            // Arguments that share their address in this call need not in the next.
            let (Some((place, _)), None) = (places.next(), places.next()) else { return None };
            Some((tensor.operand, place, tensor.bytes()))
        });
        Some(Self { device, problem, operands: placed.collect::<Option<_>>()? })
    }
}
