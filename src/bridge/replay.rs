//! The short way for a warm call of an operator's kernel.
//!
//! Most calls check their arguments, allocate their results and run one problem, and all of that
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
    /// The arguments of [`Framework::allocate`] for each result.
    results: Vec<(Dims, DType, bool)>,
    device: Device,
    problem: Problem,
    /// Each operand's place among the arguments' tensors and then the results, and its bytes.
    operands: Vec<(Operand, usize, usize)>,
}

impl KernelCall {
    /// `operator` is any number that no other operator is given.
    ///
    /// # Safety
    /// The arguments' tensors must be live, and the frame a kernel's.
    #[inline]
    pub unsafe fn of_raw(
        precision: Precision,
        frame: &Frame,
        operator: usize,
        arguments: &[RawValue],
    ) -> Result<Self> {
        let mut call = Self::new(precision, operator);
        let note = |view: &ffi::TensorView| call.memory.push((view.data, view.capacity));
        // SAFETY: passed on to the caller.
        unsafe { sign(frame, arguments, &mut call.signature, note) }?;
        Ok(call)
    }

    /// For arguments that autograd has had read, in a kernel's frame.
    #[inline]
    pub fn of_read(precision: Precision, operator: usize, arguments: &[IValue]) -> Self {
        let mut call = Self::new(precision, operator);
        sign_read(arguments, &mut call.signature, |it| call.memory.push((it.data, it.capacity)));
        call
    }

    #[inline]
    fn new(precision: Precision, operator: usize) -> Self {
        let flags = [precision.conv_tf32, precision.matmul_tf32, precision.deterministic];
        let mut call = Self { signature: Signature::new(), memory: TinyVec::new() };
        let head = flags.into_iter().fold(operator as i64, |it, flag| it << 1 | i64::from(flag));
        call.signature.push(head);
        call
    }

    /// The results, if an earlier call has shown the way. `allocate` gives each with its address.
    #[inline]
    pub fn replay<T>(
        &mut self,
        framework: &impl Framework,
        allocate: impl Fn(&[i64], DType, bool) -> Result<(T, usize)>,
    ) -> Result<Option<Vec<T>>> {
        // A thread that is ending has none.
        let known = REPLAYS.try_with(|all| all.borrow().get(&self.signature[..]).cloned());
        let Ok(Some(replay)) = known else { return Ok(None) };
        // Storage can shrink under its tensor. The long way says so.
        let is_held = |&(_, place, bytes): &(_, usize, _)| {
            self.memory.get(place).is_none_or(|it| bytes <= it.1)
        };
        if !replay.operands.iter().all(is_held) {
            return Ok(None);
        }
        let mut results = Vec::with_capacity(replay.results.len());
        for (sizes, dtype, channels_last) in &replay.results {
            let (result, address) = allocate(sizes, *dtype, *channels_last)?;
            results.push(result);
            self.memory.push((address, 0));
        }
        let mut operands = Operands::default();
        for &(operand, place, _) in &replay.operands {
            operands[operand] = self.memory[place].0 as *mut _;
        }
        let job =
            CheckedProblem { device: replay.device, problem: &replay.problem, operands: &operands };
        framework.run(job)?;
        Ok(Some(results))
    }

    /// Takes the long way, and keeps it if it was to allocate the results and to run one problem.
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
        let [(device, problem, operands)] = runs.try_into().ok()?;
        let addresses = results.iter().map(|result| result.as_ref().map(|it| it.data));
        if !addresses.eq(allocations.iter().map(|(address, _)| Some(*address))) {
            return None;
        }
        let all = self.memory.iter().map(|it| it.0).chain(allocations.iter().map(|it| it.0));
        let placed = problem.tensors().into_iter().map(|tensor| {
            let address = operands[tensor.operand].addr();
            let mut places = all.clone().enumerate().filter(|&(_, it)| it == address);
            // Arguments that share their address in this call need not in the next.
            let (Some((place, _)), None) = (places.next(), places.next()) else { return None };
            Some((tensor.operand, place, tensor.bytes()))
        });
        let operands = placed.collect::<Option<_>>()?;
        let results = allocations.into_iter().map(|(_, result)| result).collect();
        Some(Replay { results, device, problem, operands })
    }
}
