//! A model of the time of `hopper_conv/conv.cu`.

use super::maps::SourceRows;
use super::schedule::ConvSchedule;
use crate::cuda::families::common::flat::{Jobs, Sharing, View};
use crate::cuda::families::common::hopper::LINE_BYTES;
use crate::cuda::families::common::{Target, UNIT_BYTES, common_power_of_two, hopper, slowest};
use crate::problem::{Axis, ConvPass, Operand};

/// Twice the L1 that a gathering kernel has.
const BEYOND_L1_BYTES: usize = 120 << 10;

/// The cycles that one stage of the source takes of each thing that it needs.
#[derive(Default)]
struct SourceCycles {
    l2: f64,
    shared: f64,
    tma: f64,
    /// The least from one stage to the next.
    period: f64,
    /// Before the first product.
    first: f64,
}

fn packed_source(bytes: f64, target: Target) -> SourceCycles {
    let l2 = target.l2_cycles(target.costs.hopper_conv.source_traffic * bytes);
    SourceCycles { l2, shared: bytes / 128.0, ..SourceCycles::default() }
}

fn gathered_source(schedule: &ConvSchedule, bytes: f64, target: Target) -> SourceCycles {
    let (costs, gather) = (&target.costs.hopper_conv, &schedule.gather);
    let latency = gather.wait_cycles(target)
        + if hopper::streams_result(schedule.jobs.epilogue) { costs.congestion } else { 0.0 }
        + costs.issue * gather.issue_cycles(target)
        + gather.wavefronts(target)
        + costs.refetching * target.l2_cycles(refetches(&schedule.jobs) as f64 * bytes);
    SourceCycles {
        shared: gather.wavefronts(target),
        period: latency * if schedule.tiles.teams == 2 { costs.two_teams } else { 1.0 },
        first: costs.first_gather * latency,
        ..packed_source(bytes, target)
    }
}

/// How many more times a strided gather of single 16-bit elements draws each line from L2.
fn refetches(jobs: &Jobs) -> usize {
    let source = &jobs.flat.source;
    let phase_bytes = source.channels * jobs.stage_pixels * source.lane_bytes();
    let is_lost = source.access_bytes() == 2 && phase_bytes > BEYOND_L1_BYTES;
    usize::from(is_lost && jobs.flat.conv.axes[2].stride > 1) * source.refetches()
}

fn mapped_source(schedule: &ConvSchedule, mapped: SourceRows, target: Target) -> SourceCycles {
    let (costs, jobs) = (&target.costs.hopper_conv, &schedule.jobs);
    let (flat, line_bytes) = (jobs.flat, jobs.tile.units * UNIT_BYTES);
    let rows = jobs.stage_pixels as f64 / flat.periods[2] as f64 + 1.0;
    let lines = rows * flat.periods[2] as f64;
    let absent = (1.0 - flat.target.plane() as f64 / flat.image_period() as f64).max(0.0);
    let striding = if flat.axes[2].source.step > 1 { costs.strided_lines } else { 1.0 };
    let straddling = striding * straddling(mapped.pitch * flat.source.bytes, line_bytes, target);
    let tma = costs.mapped_row * rows
        + lines * (costs.mapped_line * straddling + costs.absent_line * absent);
    SourceCycles {
        l2: target.l2_cycles(costs.mapped_traffic * straddling * lines * line_bytes as f64),
        shared: costs.mapped_filling * lines * line_bytes as f64 / 128.0,
        tma,
        period: (costs.mapped_latency + tma) / (schedule.rings.source_stages - 1) as f64,
        first: costs.first_lines * tma,
    }
}

/// The factor on loading lines of `bytes` that lie `pitch` bytes apart.
fn straddling(pitch: usize, bytes: usize, target: Target) -> f64 {
    if pitch.is_multiple_of(bytes) { 1.0 } else { target.costs.hopper_conv.unaligned_lines }
}

/// TMA's cycles for one tap of a stage of mapped weights.
fn mapped_tap(jobs: &Jobs, target: Target) -> f64 {
    let (costs, flat) = (&target.costs.hopper_conv, jobs.flat);
    let line_bytes =
        UNIT_BYTES * if flat.conv.pass == ConvPass::InputGrad { 8 } else { jobs.tile.units };
    let absent =
        1.0 - flat.target.channels as f64 / (jobs.weights.rows * jobs.weights.row_tiles) as f64;
    let each = costs.weight_line * straddling(2 * flat.conv.in_channels, line_bytes, target);
    (jobs.tap_bytes() / line_bytes) as f64 * (each + costs.absent_weights * absent)
}

/// The taps of the busiest of `blocks` looping blocks, over those of as many jobs of the mean.
fn imbalance(jobs: &Jobs, blocks: usize) -> f64 {
    // Over many rounds it evens out.
    let rounds = jobs.count().div_ceil(blocks);
    let Some(masks) = jobs.masks.filter(|_| jobs.is_uneven() && rounds <= 16) else { return 1.0 };
    let phases = masks.chunks(jobs.flat.source.outer_phases());
    let taps: Vec<u32> = phases.map(|it| it.iter().map(|mask| mask.count_ones()).sum()).collect();
    let of_job = |job: usize| taps[job / jobs.weights.row_tiles % taps.len()];
    let of_block = |block: usize| (block..jobs.count()).step_by(blocks).map(of_job).sum::<u32>();
    let busiest = (0..blocks.min(jobs.slices)).map(of_block).max().unwrap_or(0);
    (busiest as usize * taps.len()) as f64
        / (rounds * taps.iter().sum::<u32>().max(1) as usize) as f64
}

/// What a tile's runs of `view`'s planes leave unused of the lines at their ends, for each byte
/// that they span. Only a 1x1 layer has widths that start every run on a line.
fn cut_lines(jobs: &Jobs, view: &View) -> f64 {
    let is_pointwise = jobs.flat.conv.axes.iter().all(Axis::is_pointwise);
    let are_planes_aligned = (view.plane() * view.bytes).is_multiple_of(LINE_BYTES / 2);
    let run = jobs.tile.pixels() * view.lane_bytes() / view.vector;
    let unused = LINE_BYTES - common_power_of_two(LINE_BYTES, [run]);
    f64::from(is_pointwise && view.is_planar() && are_planes_aligned) * unused as f64
        / run.max(LINE_BYTES) as f64
}

/// A rough time, from the busiest multiprocessor's products, loads and stores.
pub fn cycles(schedule: &ConvSchedule, target: Target) -> f64 {
    let costs = &target.costs.hopper_conv;
    let ConvSchedule { jobs, tiles, rings, .. } = schedule;
    let (chunks, taps) = jobs.work();
    let sharers = if tiles.sharing == Sharing::Turns { 1.0 } else { 2.0 };

    let instructions = taps * sharers * (tiles.blocks * tiles.units / 2) as f64;
    let batches = taps / rings.stage_taps as f64;
    let products =
        instructions * hopper::wgmma_cycles(tiles.width) + batches * costs.batch / sharers;
    let source_bytes = (tiles.units * jobs.stage_pixels * UNIT_BYTES) as f64;
    let source = match (schedule.mapped, tiles.teams) {
        (Some(mapped), _) => mapped_source(schedule, mapped, target),
        (None, 0) => packed_source(source_bytes, target),
        (None, _) => gathered_source(schedule, source_bytes, target),
    };
    let streamed_taps = if rings.resident { 0.0 } else { taps };
    let streamed = streamed_taps * jobs.tap_bytes() as f64;
    let tap_tma = if tiles.maps_weights { mapped_tap(jobs, target) } else { 0.0 };
    // Blocks whose phases differ fall out of step, and no longer load the same weights together.
    let weight_traffic = if jobs.is_uneven() { costs.uneven_weights } else { costs.weight_traffic };
    let loads = source.l2 + target.l2_cycles(weight_traffic * streamed);
    let shared = costs.operand_reads * instructions * (16.0 + tiles.width as f64 / 4.0)
        + costs.filling * source.shared
        + streamed / 128.0;
    let chunk =
        |taps: f64| slowest([products, loads, source.period, source.tma + taps * tap_tma, shared]);
    let sum =
        chunks * chunk(streamed_taps) * imbalance(jobs, schedule.blocks).powf(costs.imbalance);
    // The first tile also waits for weights that stay.
    let first = source.first
        + costs.first_lines * rings.stage_taps as f64 * tap_tma
        + chunks * (chunk(taps) - chunk(streamed_taps));

    let stores = jobs.store_cycles(target);
    let waves = jobs.count().div_ceil(schedule.blocks) as f64;
    let busiest = match tiles.sharing {
        Sharing::Turns => {
            waves
                * slowest([
                    sum,
                    costs.ping_pong_work * (chunks * products + stores),
                    costs.ping_pong_stores * stores,
                ])
                + stores
        }
        _ => waves * (costs.mainloop * sum + costs.stores * stores),
    };
    let (flat, conv) = (jobs.flat, &jobs.flat.conv);
    let moving = |operand| target.memory_cycles(conv.span(operand) * flat.source.bytes);
    let cut_reads = if tiles.teams > 0 { cut_lines(jobs, &flat.source) } else { 0.0 };
    let memory = costs.traffic * target.memory_cycles(jobs.memory_bytes())
        + costs.cut_reads * cut_reads * moving(conv.source())
        + costs.cut_writes * cut_lines(jobs, &flat.target) * moving(conv.result());
    let launch =
        if jobs.tile.packs || jobs.tile.packs_weights { costs.launch } else { costs.lone_launch };
    // Mapped weights come from memory a line at a time, while the products wait.
    let cold_bytes = usize::from(tiles.maps_weights) * 2 * conv.span(Operand::Weight);
    launch
        + costs.cold_weights * target.memory_cycles(cold_bytes)
        + slowest([busiest + first, memory])
        + jobs.other_cycles(target)
        + target.first_pass_cycles(conv, schedule.carries_prologue)
}
