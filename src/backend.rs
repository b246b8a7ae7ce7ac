//! What the registry asks of a device.

mod std_host;

pub use std_host::StdHost;

pub use crate::invocation::{Host, Invocation, Operands};

use std::fmt::Debug;
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Result;
use crate::problem::Problem;

/// Whether a plan's code may be specific to its image size. Batch and rows never enter the code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sizes {
    /// Constants of the kernel, which is fastest.
    Fixed,
    /// Run-time values, so that a layer which keeps seeing new sizes stops compiling.
    Varying,
}

/// Something that the compiler did to a kernel, which no model of its time foresaw.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flaw {
    /// What it is.
    pub text: String,
    /// Whether another candidate is surely faster, so that it does not even serve as a guess.
    pub is_grave: bool,
}

/// A device's kernels, as the registry sees them.
pub trait Backend: Send + Sync {
    /// A choice of kernel and tiles. Stored in tuning results, so it may come back edited.
    type Config: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync;
    /// Everything needed to run one problem.
    type Plan: Send + Sync;

    /// Whether [`Backend::build`] compiles kernels and keeps them, so that it pays to call it early.
    const COMPILES: bool = false;

    /// Names the kind of device. Tuning results pass between devices of the same name.
    fn identity(&self) -> &str;

    /// What its cost models know of the device, if their coefficients can be fitted.
    fn hardware(&self) -> Option<serde_json::Value> {
        None
    }

    /// The configurations worth timing, best guess first. A pure function of its arguments and the
    /// kind of device; never empty.
    fn candidates(&self, problem: &Problem, sizes: Sizes) -> Vec<Self::Config>;

    /// Whether a configuration from a file is safe for the problem. `None` if the back end cannot
    /// tell for every configuration, and then only its candidates are trusted.
    fn check(&self, _: &Problem, _: &Self::Config, _: Sizes) -> Option<Result<()>> {
        None
    }

    /// Makes a plan, or refuses a configuration that cannot run the problem.
    fn build(&self, problem: &Problem, config: &Self::Config, sizes: Sizes) -> Result<Self::Plan>;

    /// Whether [`Backend::build`] would have to wait for the compiler.
    fn must_compile(&self, _: &Problem, _: &Self::Config, _: Sizes) -> bool {
        false
    }

    /// How a plan's code came out worse than it was meant to. The tuner does not time such a plan.
    fn flaw(&self, _plan: &Self::Plan) -> Option<Flaw> {
        None
    }

    /// Runs a plan. It writes every element of the results, and reads none of them first.
    fn run(&self, plan: &Self::Plan, call: Invocation) -> Result<()>;

    /// Lets go, when it safely can, of whatever no plan needs.
    fn release(&self) {}

    /// Whether plans can be timed now. They cannot while a CUDA graph is being captured.
    fn can_time(&self, call: Invocation) -> bool;

    /// Runs a plan a few times and gives the device's time for one run.
    fn time(&self, plan: &Self::Plan, call: Invocation) -> Result<Duration>;
}
