//! The weight gradient, on `ampere_weight_grad/weight_grad.cu`.

mod schedule;
mod search;

use self::schedule::AmpereWeightGradSchedule;
pub use self::schedule::AmpereWeightGradTiles;
use super::common::flat::FilterTiles;
use super::common::{Claim, Family, Offer, Sources, Target, ampere, embed, flat};
use crate::cuda::program::{Grid, Program};
use crate::problem::{ConvPass, Problem};
use crate::{Error, Result};

impl Family for AmpereWeightGradTiles {
    const SOURCES: Sources = embed!["ampere_weight_grad/weight_grad.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        match problem {
            Problem::Conv(conv)
                if conv.pass == ConvPass::WeightGrad
                    && !target.gpu.is_hopper()
                    && flat::applies(conv) =>
            {
                Offer::claiming(Claim::Leads, flat::is_large(conv), search::ranked(conv, target))
            }
            _ => Offer::NONE,
        }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        self.with_schedule(problem, target, |schedule| search::cycles(schedule, target)).ok()
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        self.with_schedule(problem, target, |schedule| {
            let AmpereWeightGradSchedule { filters, occupancy, feeds, stages, .. } = *schedule;
            let shared_bytes = stages * (feeds[0].bytes + feeds[1].bytes);
            let grid = Grid::new(filters.blocks(), occupancy.threads(), shared_bytes);
            let kernel = ("ampere_conv", "ampere_weight_grad/weight_grad.cu");
            filters.program(kernel, grid, &feeds.map(|feed| feed.gather), target, |_, launch| {
                feeds[0].describe(launch, "SOURCE");
                feeds[1].describe(launch, "TARGET");
                launch
                    .constant("ROW_WARPS", self.warps[0])
                    .constant("RESIDENT_BLOCKS", occupancy.blocks)
                    .constant("STAGES", stages)
                    .constant("SOURCE_PIXELS", self.pixels + filters.flat.halo(target.sizes));
            })
        })
    }
}

impl AmpereWeightGradTiles {
    fn with_schedule<T>(
        &self,
        problem: &Problem,
        target: Target,
        use_it: impl FnOnce(&AmpereWeightGradSchedule) -> T,
    ) -> Result<T> {
        let Problem::Conv(conv) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        ampere::check(conv.numerics, target)?;
        let flat = FilterTiles::flatten(conv, &self.folding, target)?;
        Ok(use_it(&AmpereWeightGradSchedule::new(&flat, self, target)?))
    }
}
