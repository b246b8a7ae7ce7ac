//! What a kernel family has to say for itself.

use super::target::Target;
use crate::Result;
use crate::cuda::program::Program;
use crate::problem::Problem;

/// Files of `kernels/`: each one's path there, and its text.
pub type Sources = &'static [(&'static str, &'static str)];

/// Makes [`Sources`] of paths.
macro_rules! embed_sources {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)))),*]
    };
}
pub(crate) use embed_sources as embed;

/// Implemented by a family's configuration, which tuning results store.
pub trait Family: Copy {
    /// The files in its folder.
    const SOURCES: Sources;

    /// What it would try for a problem. A pure function of its arguments.
    fn offer(problem: &Problem, target: Target) -> Offer<Self>;

    /// This configuration's cycles by the model that ranks its offers, if it has one and applies.
    fn cycles(&self, _: &Problem, _: Target) -> Option<f64> {
        None
    }

    /// The launches, or why this configuration cannot run the problem. It may come from an edited
    /// file, so any value must be refused or be right.
    fn program(&self, problem: &Problem, target: Target) -> Result<Program>;

    /// Whether its kernel can do this problem's sums and tell its images apart. If not, `program`
    /// is given the problem without an epilogue that has either.
    fn carries_epilogue(&self, _: &Problem, _: Target) -> bool {
        false
    }

    /// The same for any prologue, or for a product's `row_norm`.
    fn carries_prologue(&self, _: &Problem, _: Target) -> bool {
        false
    }

    /// Fits the guess for a product's class of rows to the product itself.
    fn steadied(self, _: &Problem, _: Target) -> Self {
        self
    }
}

/// How well a family knows itself to suit a problem. Cost models are compared only within a claim,
/// as each is fitted where its family does well.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// The problem is of the kind that it was written for.
    Leads,
    /// It beats the general families there.
    Suits,
    /// It is a general family.
    General,
    /// It runs the problem, and may surprise.
    Trails,
}

/// A family's configurations for a problem.
#[derive(Debug)]
pub struct Offer<T> {
    pub claim: Claim,
    /// Each with its cycles by the family's model, best first.
    pub ranked: Vec<(T, f64)>,
}

impl<T> Offer<T> {
    pub const NONE: Self = Self { claim: Claim::Trails, ranked: Vec::new() };

    /// With `claim` if the problem `is_suited`, and otherwise trailing.
    pub fn claiming(claim: Claim, is_suited: bool, ranked: Vec<(T, f64)>) -> Self {
        Self { claim: if is_suited { claim } else { Claim::Trails }, ranked }
    }

    pub fn map<U>(self, wrap: fn(T) -> U) -> Offer<U> {
        let ranked = self.ranked.into_iter().map(|(tiles, cycles)| (wrap(tiles), cycles));
        Offer { claim: self.claim, ranked: ranked.collect() }
    }
}
