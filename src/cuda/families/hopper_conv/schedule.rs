//! The tiles of `hopper_conv/conv.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use super::maps::{self, SourceRows};
use crate::Result;
use crate::cuda::families::common::flat::{
    Flat, Folding, Gather, JobTile, Jobs, SHARED_BYTES_WITH_GATHERS, Scatter, Sharing,
};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::{BARRIER_BYTES, MOST_STAGES, Registers};
use crate::cuda::families::common::{Target, UNIT_BYTES};
use crate::error::require;
use crate::problem::Extent;

/// The threads that gather one stage.
const TEAM_THREADS: usize = 96;

/// A block's share of the convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConvTiles {
    pub folding: Folding,
    pub sharing: Sharing,
    /// Each consumer's blocks of 64 rows.
    pub blocks: usize,
    /// Each consumer's pixels.
    pub width: usize,
    /// The units of channels in one stage.
    pub units: usize,
    /// The warpgroups that gather the source. With none, a launch of its own packs it first,
    /// unless it is mapped.
    pub teams: usize,
    /// The blocks that share each sum.
    pub splits: usize,
    /// Whether planes that start anywhere are stored in whole sectors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub realigns: bool,
    /// Whether TMA reads the source where it lies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maps_source: bool,
    /// The same for the weights, which otherwise a launch of their own packs first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maps_weights: bool,
}

impl ConvTiles {
    pub fn job(&self) -> JobTile {
        let Self { sharing, blocks, width, units, splits, realigns, .. } = *self;
        let overlap = if realigns { Scatter::OVERLAP } else { 0 };
        let (packs, packs_weights) = (self.teams == 0 && !self.maps_source, !self.maps_weights);
        JobTile { sharing, blocks, width, units, splits, packs, packs_weights, overlap }
    }
}

/// All that follows from a flat convolution and its tiles.
pub struct ConvSchedule<'a> {
    pub jobs: Jobs<'a>,
    pub tiles: ConvTiles,
    pub carries_prologue: bool,
    pub gather: Gather,
    pub mapped: Option<SourceRows>,
    pub registers: Registers,
    pub rings: Rings,
    pub blocks: usize,
}

/// How shared memory is divided.
#[derive(Debug, Clone, Copy)]
pub struct Rings {
    pub source_bytes: usize,
    pub source_stages: usize,
    pub weight_stages: usize,
    pub stage_taps: usize,
    /// Whether a block's weights are loaded once, and stay.
    pub resident: bool,
    pub bytes: usize,
}

impl<'a> ConvSchedule<'a> {
    pub fn new(
        flat: &'a Flat,
        epilogue: &'a Epilogue,
        masks: Option<&'a [u32]>,
        tiles: &ConvTiles,
        target: Target,
    ) -> Result<Self> {
        let known = (1..=2).contains(&tiles.blocks)
            && (16..=256).contains(&tiles.width)
            && tiles.width.is_multiple_of(16)
            && (2..=16).contains(&tiles.units)
            && tiles.units.is_multiple_of(2)
            && tiles.teams <= if tiles.maps_source { 0 } else { 2 };
        require(known, "no such tile")?;
        let jobs = Jobs::new(flat, epilogue, masks, tiles.job(), target)?;
        let mapped = tiles.maps_source.then(|| SourceRows::new(&jobs, target)).transpose()?;
        tiles.maps_weights.then(|| maps::check_weights(&jobs)).transpose()?;
        let gather = Gather::new(&flat.source, tiles.units, jobs.stage_pixels, TEAM_THREADS);
        let gathered =
            if tiles.teams == 0 { 0 } else { gather.registers() + 3 * gather.passes().min(4) };
        let prologue = &flat.conv.prologue;
        let carries_prologue =
            tiles.teams > 0 && !prologue.is_plain() && !prologue.has_extent(Extent::Image);
        // A unit's terms.
        let gathered =
            gathered + if carries_prologue { 8 + 8 * prologue.tensors().len().min(3) } else { 0 };
        let demands = epilogue.demands;
        // A chunk's loads, and what a lane holds of each block's channels.
        let for_runs = 8
            + 8 * demands.loaded_bytes.min(6)
            + 2 * tiles.blocks * (demands.terms + demands.sums).min(8);
        let held = tiles.blocks * tiles.width / 2
            + if tiles.realigns { 40 } else { 32 }
            + if jobs.finishes_runs { for_runs } else { 4 * demands.terms.min(8) };
        let registers = Registers::divide(2, tiles.teams, tiles.width, held, gathered)?;
        let source_bytes =
            mapped.map_or(tiles.units * gather.pitch() * UNIT_BYTES, |it| it.rows * it.row_bytes);
        let rings = divide_shared_memory(&jobs, tiles, source_bytes, target)?;
        let blocks = jobs.looping_blocks(target.gpu.multiprocessors, |blocks| {
            !rings.resident || blocks.is_multiple_of(jobs.slices)
        });
        Ok(Self { jobs, tiles: *tiles, carries_prologue, gather, mapped, registers, rings, blocks })
    }

    /// The sets of jobs that a block keeps to one of, for its weights or its sums.
    pub fn block_teams(&self) -> usize {
        match () {
            _ if self.rings.resident => self.jobs.slices,
            _ if self.jobs.carries_epilogue => self.jobs.row_sets(),
            _ => 1,
        }
    }
}

fn divide_shared_memory(
    jobs: &Jobs,
    tiles: &ConvTiles,
    source: usize,
    target: Target,
) -> Result<Rings> {
    let limit = if tiles.teams == 0 { usize::MAX } else { SHARED_BYTES_WITH_GATHERS };
    let fixed = 2 * jobs.scatter.staging_bytes() + BARRIER_BYTES;
    let room = target.gpu.shared_bytes.min(limit).saturating_sub(fixed);
    let (tap, taps) = (jobs.tap_bytes(), jobs.flat.taps());
    let rings = |stage_taps: usize, weight_stages: usize, resident| {
        let weights = weight_stages * stage_taps * tap;
        let source_stages = (room.saturating_sub(weights) / source).min(6);
        let bytes = fixed + weights + source_stages * source;
        Rings { source_bytes: source, source_stages, weight_stages, stage_taps, resident, bytes }
    };

    let stage_taps = jobs.taps_within(32 * jobs.weights.rows * 32);
    let resident = rings(stage_taps, jobs.weights.chunks * taps / stage_taps, true);
    // A block keeps its slice only if the slices divide the grid, which should idle few.
    let processors = target.gpu.multiprocessors;
    let keeps_slice =
        jobs.split.count == 1 && !jobs.is_uneven() && processors % jobs.slices <= processors / 32;
    // TMA needs no stage for its loads to wait in.
    let fewest = if tiles.maps_source && taps * tiles.units >= 32 { 2 } else { 3 };
    if keeps_slice && resident.weight_stages <= MOST_STAGES && resident.source_stages >= fewest {
        return Ok(resident);
    }
    let stage_taps = jobs.taps_within(20 << 10);
    let stages_beside = |sources: usize| room.saturating_sub(sources * source) / (stage_taps * tap);
    // With few taps the two rings turn together, and need the same depth.
    let together = room / (source + taps * tap);
    let sources = if stages_beside(3) >= 3 { together.clamp(3, 6) } else { 2 };
    let streamed = rings(stage_taps, stages_beside(sources).min(MOST_STAGES), false);
    require(streamed.weight_stages >= 3, "the tile leaves too few stages")?;
    Ok(streamed)
}
