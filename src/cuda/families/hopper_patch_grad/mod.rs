//! The weight gradient from patches that TMA loads, on `hopper_patch_grad/weight_grad.cu`.

mod layer;
mod schedule;
mod search;

use self::layer::PatchLayer;
use self::schedule::PatchSchedule;
pub use self::schedule::PatchTiles;
use super::common::hopper;
use super::common::roll_call::Work;
use super::common::{Claim, Family, Offer, Sources, Target, WARPGROUP, embed, flat};
use crate::Result;
use crate::cuda::program::{Grid, Program};
use crate::problem::{Axis, Problem};

impl Family for PatchTiles {
    const SOURCES: Sources = embed!["hopper_patch_grad/weight_grad.cu"];

    fn offer(problem: &Problem, target: Target) -> Offer<Self> {
        let Ok(layer) = PatchLayer::of(problem, target) else { return Offer::NONE };
        Offer::claiming(Claim::Leads, flat::is_large(&layer.conv), search::ranked(&layer, target))
    }

    fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
        let layer = PatchLayer::of(problem, target).ok()?;
        Some(search::cycles(&PatchSchedule::new(&layer, self, target).ok()?, target))
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        program(&PatchSchedule::new(&PatchLayer::of(problem, target)?, self, target)?, target)
    }
}

fn program(schedule: &PatchSchedule, target: Target) -> Result<Program> {
    let PatchSchedule { layer, tiles, sums, shared_bytes, .. } = schedule;
    let conv = &layer.conv;
    let mut program = layer.copies.begin(target);
    let partials = program.reserve(sums.bytes());
    let grid = Grid::new(schedule.blocks(), (schedule.consumers + 1) * WARPGROUP, *shared_bytes);
    let work = Work {
        items: schedule.tile_count() * schedule.patch_count(),
        teams: schedule.tile_count(),
        quorum: Work::quorum_of_stages(conv.numerics, conv.batch * conv.output_pixels()),
        cycles: search::kernel_cycles(schedule, target),
    };
    let (file, largest) = ("hopper_patch_grad/weight_grad.cu", work.items.max(sums.bytes() / 4));
    let mut launch = target.launch("hopper_patch_weight_grad", file, conv.numerics, largest);
    work.describe(&mut program, &mut launch, grid, target);
    hopper::define_wgmma(&mut launch, conv.numerics, schedule.width());
    let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
    let [input, gradient] = schedule.boxes;
    launch
        .constant("TILE_CHANNELS", tiles.channels)
        .constant("TILE_FILTERS", tiles.filters)
        .constant("PATCH_WIDTH", tiles.width)
        .constant("PATCH_HEIGHT", tiles.height)
        .constant("INPUT_HEIGHT", input.height)
        .constant("GRADIENT_WIDTH", gradient.width)
        .constant("GRADIENT_AT", schedule.gradient_at)
        .constant("STAGE_BYTES", schedule.stage_bytes)
        .constant("STAGES", schedule.stages)
        .constant("MERGED", tiles.merged)
        .tensor_maps("maps", vec![layer.map(0, input), layer.map(1, gradient)])
        .pointer("partials", "float", partials)
        .fixed_list("filter", &each(|axis| axis.filter))
        .fixed_list("dilation", &each(|axis| axis.dilation))
        .fixed_list("padding", &each(|axis| axis.padding))
        .fixed("plane_stride", conv.axes[0].stride)
        .divisor_list("patches", &schedule.patches)
        .fixed("channels", tiles.merged * conv.in_channels)
        .fixed("filters", tiles.merged * conv.out_channels)
        .fixed("groups", conv.groups / tiles.merged)
        .fixed("channel_tiles", schedule.channel_tiles)
        .fixed("filter_tiles", schedule.filter_tiles)
        .fixed("row_tiles", schedule.row_tiles);
    program.launches.extend([launch.finish(grid), sums.finish(partials, target)]);
    Ok(program)
}
