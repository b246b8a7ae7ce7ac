//! The weight gradient, on `hopper_weight_grad/weight_grad.cu`.

mod schedule;
mod search;

use self::schedule::WeightGradSchedule;
pub use self::schedule::WeightGradTiles;
use super::common::flat::FilterTiles;
use super::common::hopper::{self, BARRIER_BYTES};
use super::common::roll_call::Work;
use super::common::{Claim, Family, Offer, Sources, Target, embed, flat};
use crate::cuda::program::{Grid, Program};
use crate::problem::{ConvPass, ConvProblem, Problem};
use crate::{Error, Result};

impl Family for WeightGradTiles {
    const SOURCES: Sources = embed!["hopper_weight_grad/weight_grad.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        match problem {
            Problem::Conv(conv)
                if conv.pass == ConvPass::WeightGrad
                    && target.gpu.is_hopper()
                    && flat::applies(conv) =>
            {
                Offer::claiming(Claim::Leads, flat::is_large(conv), search::ranked(conv, target))
            }
            _ => Offer::NONE,
        }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        let Problem::Conv(conv) = problem else { return None };
        let flat = FilterTiles::flatten(conv, &self.folding, target).ok()?;
        Some(search::cycles(&WeightGradSchedule::new(&flat, self, target).ok()?, target))
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        let Problem::Conv(conv) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        program(conv, self, target)
    }
}

fn program(conv: &ConvProblem, tiles: &WeightGradTiles, target: Target) -> Result<Program> {
    hopper::check(conv.numerics, target)?;
    let flat = FilterTiles::flatten(conv, &tiles.folding, target)?;
    let schedule = WeightGradSchedule::new(&flat, tiles, target)?;
    let WeightGradSchedule { filters, gathers, registers, .. } = &schedule;
    let shared_bytes = schedule.stages * schedule.stage_bytes + BARRIER_BYTES;
    let grid = Grid::new(filters.blocks(), registers.threads, shared_bytes);
    let kernel = ("hopper_conv", "hopper_weight_grad/weight_grad.cu");
    let work = Work {
        items: filters.stages(),
        teams: filters.tiles(),
        quorum: Work::quorum_of_stages(conv.numerics, flat.pixels()),
        cycles: search::cycles(&schedule, target) - filters.packing_cycles(target),
    };
    Ok(filters.program(kernel, grid, gathers, target, |program, launch| {
        work.describe(program, launch, grid, target);
        hopper::define_wgmma(launch, conv.numerics, tiles.width);
        registers.describe(launch);
        launch
            .constant("CONSUMERS", tiles.consumers)
            .constant("ROW_BLOCKS", tiles.blocks)
            .constant("TEAMS", tiles.teams)
            .constant("STAGES", schedule.stages)
            .constant("BANDS", schedule.bands)
            .constant("SOURCE_PIXELS", schedule.source_pixels)
            .constant("SOURCE_PITCH", gathers[0].pitch())
            .constant("TARGET_PITCH", schedule.target_pitch);
    }))
}
