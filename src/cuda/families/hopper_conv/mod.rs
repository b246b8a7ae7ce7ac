//! The forward pass and the data gradient, on `hopper_conv/conv.cu`.

mod maps;
mod model;
mod schedule;
mod search;

use self::schedule::ConvSchedule;
pub use self::schedule::ConvTiles;
use super::common::flat::Jobs;
use super::common::fusion::{Epilogue, Returned, StepsCode};
use super::common::roll_call::Work;
use super::common::{Claim, Family, Offer, Sources, Target, embed, flat, hopper};
use crate::cuda::program::{Grid, Program};
use crate::problem::{ConvPass, Operand, Problem};
use crate::{Error, Result};

impl Family for ConvTiles {
    const SOURCES: Sources = embed!["hopper_conv/conv.cu", "hopper_conv/stages.cuh"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        match problem {
            Problem::Conv(conv)
                if conv.pass != ConvPass::WeightGrad
                    && target.gpu.is_hopper()
                    && flat::applies(conv) =>
            {
                Offer::claiming(Claim::Leads, flat::is_large(conv), search::ranked(conv, target))
            }
            _ => Offer::NONE,
        }
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        self.with_schedule(problem, target, |schedule| Ok(model::cycles(schedule, target))).ok()
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        self.with_schedule(problem, target, |schedule| program(schedule, target))
    }

    fn carries_epilogue(&self, problem: &Problem, target: Target) -> bool {
        self.with_schedule(problem, target, |it| Ok(it.jobs.carries_epilogue)).unwrap_or(false)
    }

    fn carries_prologue(&self, problem: &Problem, target: Target) -> bool {
        self.with_schedule(problem, target, |it| Ok(it.carries_prologue)).unwrap_or(false)
    }
}

impl ConvTiles {
    fn with_schedule<T>(
        &self,
        problem: &Problem,
        target: Target,
        use_it: impl FnOnce(&ConvSchedule) -> Result<T>,
    ) -> Result<T> {
        let Problem::Conv(conv) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        hopper::check(conv.numerics, target)?;
        let flat = Jobs::flatten(conv, &self.folding, self.splits, target)?;
        let (epilogue, masks) = (Epilogue::of_conv(conv), flat.tap_masks());
        use_it(&ConvSchedule::new(&flat, &epilogue, masks.as_deref(), self, target)?)
    }
}

fn program(schedule: &ConvSchedule, target: Target) -> Result<Program> {
    let ConvSchedule { jobs, tiles, gather, rings, .. } = schedule;
    let conv = &jobs.flat.conv;
    let grid = Grid::new(schedule.blocks, schedule.registers.threads, rings.bytes);
    let work = Work {
        items: jobs.count(),
        teams: schedule.block_teams(),
        quorum: Work::quorum_of_tiles(conv.numerics, jobs.epilogue.fusion.has_sums()),
        cycles: model::cycles(schedule, target) - jobs.other_cycles(target),
    };
    let kernel = ("hopper_conv", "hopper_conv/conv.cu");
    jobs.program(kernel, grid, gather, target, |program, launch| {
        work.describe(program, launch, grid, target);
        hopper::define_wgmma(launch, conv.numerics, tiles.width);
        schedule.registers.describe(launch);
        if schedule.carries_prologue {
            let (fusion, dtype, side) = (&conv.prologue, conv.numerics.dtype, Operand::Prologue);
            StepsCode { fusion, dtype, result: Returned::ToKernel, side, period: 1 }
                .describe(launch, "Prologue");
        }
        let source_map = schedule.mapped.map(|rows| rows.map(jobs));
        let weight_map = tiles.maps_weights.then(|| maps::weight_map(jobs, rings.stage_taps));
        let maps: Vec<_> = source_map.into_iter().chain(weight_map).collect();
        if !maps.is_empty() {
            launch.tensor_maps("maps", maps);
        }
        launch
            .constant("MAPS_SOURCE", tiles.maps_source)
            .constant("MAPS_WEIGHTS", tiles.maps_weights)
            .constant("IS_INPUT_GRAD", conv.pass == ConvPass::InputGrad)
            .constant("SOURCE_BYTES", rings.source_bytes)
            .define("HAS_PROLOGUE", u8::from(schedule.carries_prologue))
            .constant("WARP_SLABS", 1)
            .constant("TEAMS", tiles.teams)
            .constant("SOURCE_PITCH", gather.pitch())
            .constant("SOURCE_STAGES", rings.source_stages)
            .constant("WEIGHT_STAGES", rings.weight_stages)
            .constant("STAGE_TAPS", rings.stage_taps)
            .constant("RESIDENT", rings.resident);
    })
}
