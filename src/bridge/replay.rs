//! The short way for a warm call of an operator's kernel.
//!
//! Most calls check their arguments, allocate their results and run one problem, and all of that
//! follows from the call's signature. So a thread notes it once, and then only repeats it.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use tinyvec::TinyVec;

use super::ffi::{self, Frame, RawValue};
use super::libtorch::{Journal, Libtorch};
use super::signature::{Signature, sign};
use super::values::{Reference, element_type, torch_error};
use crate::Result;
use crate::backend::Operands;
use crate::ops::{CheckedProblem, Dims, Framework, Tensor};
use crate::problem::{DType, Operand, Problem};
use crate::registry::Device;

const MAX_REPLAYS: usize = 2048;

thread_local!(static REPLAYS: RefCell<HashMap<Box<[i64]>, Rc<Replay>>> = RefCell::default());

/// A call, as far as a replay needs it.
pub struct KernelCall<'a> {
    frame: &'a Frame,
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

impl<'a> KernelCall<'a> {
    /// # Safety
    /// The arguments' tensors must be live for `'a`, and the frame that of operator `index`'s kernel.
    #[inline]
    pub unsafe fn new(frame: &'a Frame, index: usize, arguments: &'a [RawValue]) -> Result<Self> {
        let precision = Libtorch::without_call(frame).precision()?;
        let flags = [precision.conv_tf32, precision.matmul_tf32, precision.deterministic];
        let mut call = Self { frame, signature: Signature::new(), memory: TinyVec::new() };
        call.signature
            .push(flags.into_iter().fold(index as i64, |it, flag| it << 1 | i64::from(flag)));
        let note = |view: &ffi::TensorView| call.memory.push((view.data, view.capacity));
        // SAFETY: passed on to the caller.
        unsafe { sign(frame, arguments, &mut call.signature, note) }?;
        Ok(call)
    }

    /// The results, which each carry a reference, if an earlier call has shown the way.
    #[inline]
    pub fn replay(&mut self) -> Result<Option<Vec<usize>>> {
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
            let tensor = ffi::allocate(self.frame, sizes, element_type(*dtype), *channels_last);
            let tensor = tensor.map_err(torch_error)?;
            // SAFETY: a new tensor is live, and carries a reference.
            results.extend(unsafe { Reference::take(tensor) });
            // SAFETY: as above.
            self.memory.push((unsafe { ffi::address(tensor) }, 0));
        }
        let mut operands = Operands::default();
        for &(operand, place, _) in &replay.operands {
            operands[operand] = self.memory[place].0 as *mut _;
        }
        let job =
            CheckedProblem { device: replay.device, problem: &replay.problem, operands: &operands };
        Libtorch::without_call(self.frame).run(job)?;
        Ok(Some(results.into_iter().map(Reference::give).collect()))
    }

    /// Keeps what the call did, if that was to allocate `results` and to run one problem on them.
    pub fn remember(&self, journal: Journal, results: &[Option<Tensor>]) {
        if let Some(replay) = self.replay_of(journal, results) {
            let _ = REPLAYS.try_with(|all| {
                let mut all = all.borrow_mut();
                if all.len() >= MAX_REPLAYS {
                    all.clear();
                }
                all.insert(self.signature[..].into(), Rc::new(replay));
            });
        }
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
