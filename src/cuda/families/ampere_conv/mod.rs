//! The forward pass and the data gradient, on `ampere_conv/conv.cu`.

mod schedule;
mod search;

use self::schedule::AmpereConvSchedule;
pub use self::schedule::AmpereConvTiles;
use super::common::flat::Jobs;
use super::common::fusion::Epilogue;
use super::common::{Claim, Family, Offer, Sources, Target, ampere, embed, flat};
use crate::cuda::program::{Grid, Program};
use crate::problem::{ConvPass, Problem};
use crate::{Error, Result};

impl Family for AmpereConvTiles {
    const SOURCES: Sources = embed!["ampere_conv/conv.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        match problem {
            Problem::Conv(conv)
                if conv.pass != ConvPass::WeightGrad
                    && !target.gpu.is_hopper()
                    && flat::applies(conv) =>
            {
                Offer::claiming(Claim::Leads, flat::is_large(conv), search::ranked(conv, target))
            }
            _ => Offer::NONE,
        }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        self.with_schedule(problem, target, |schedule| Ok(search::cycles(schedule, target))).ok()
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        self.with_schedule(problem, target, |schedule| program(schedule, target))
    }

    fn carries_epilogue(&self, problem: &Problem, target: Target) -> bool {
        self.with_schedule(problem, target, |it| Ok(it.jobs.carries_epilogue)).unwrap_or(false)
    }
}

impl AmpereConvTiles {
    fn with_schedule<T>(
        &self,
        problem: &Problem,
        target: Target,
        use_it: impl FnOnce(&AmpereConvSchedule) -> Result<T>,
    ) -> Result<T> {
        let Problem::Conv(conv) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        ampere::check(conv.numerics, target)?;
        let flat = Jobs::flatten(conv, &self.folding, self.splits, target)?;
        let (epilogue, masks) = (Epilogue::of_conv(conv), flat.tap_masks());
        use_it(&AmpereConvSchedule::new(&flat, &epilogue, masks.as_deref(), self, target)?)
    }
}

fn program(schedule: &AmpereConvSchedule, target: Target) -> Result<Program> {
    let AmpereConvSchedule { jobs, occupancy, source, stages, .. } = schedule;
    let grid = Grid::new(schedule.blocks(target)?, occupancy.threads(), stages.bytes);
    let kernel = ("ampere_conv", "ampere_conv/conv.cu");
    jobs.program(kernel, grid, &source.gather, target, |_, launch| {
        source.describe(launch, "SOURCE");
        launch
            .value("jobs", jobs.count())
            .constant("WARP_SLABS", 4)
            .constant("RESIDENT_BLOCKS", occupancy.blocks)
            .constant("SOURCE_STAGES", stages.source)
            .constant("WEIGHT_STAGES", stages.weights)
            .constant("STAGE_TAPS", stages.taps);
    })
}
