//! The tiles of `ampere_conv/conv.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cuda::families::common::Target;
use crate::cuda::families::common::ampere::{Feed, Occupancy, WarpTile};
use crate::cuda::families::common::flat::{Flat, Folding, JobTile, Jobs, Sharing};
use crate::cuda::families::common::fusion::Epilogue;
use crate::error::require;

/// A longer step only takes longer to compile.
const MOST_STEP_UNITS: usize = 24;

/// A block's share of the convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmpereConvTiles {
    pub folding: Folding,
    /// With turns, a block is one warpgroup.
    pub sharing: Sharing,
    /// Each warpgroup's blocks of 64 rows.
    pub blocks: usize,
    /// Each warpgroup's pixels.
    pub width: usize,
    /// The units of channels in one stage.
    pub units: usize,
    /// Whether a launch of its own packs the source first.
    pub packs: bool,
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
    /// The blocks that share each sum.
    pub splits: usize,
}

impl AmpereConvTiles {
    pub fn job(&self) -> JobTile {
        let Self { sharing, blocks, width, units, splits, packs, .. } = *self;
        JobTile { sharing, blocks, width, units, splits, packs, packs_weights: true, overlap: 0 }
    }
}

/// All that follows from a flat convolution and its tiles.
pub struct AmpereConvSchedule<'a> {
    pub jobs: Jobs<'a>,
    pub occupancy: Occupancy,
    pub warp: WarpTile,
    pub source: Feed,
    pub stages: Stages,
}

/// How shared memory is divided.
#[derive(Debug, Clone, Copy)]
pub struct Stages {
    pub source: usize,
    pub weights: usize,
    /// Of a stage of weights.
    pub taps: usize,
    pub bytes: usize,
}

impl<'a> AmpereConvSchedule<'a> {
    pub fn new(
        flat: &'a Flat,
        epilogue: &'a Epilogue,
        masks: Option<&'a [u32]>,
        tiles: &AmpereConvTiles,
        target: Target,
    ) -> Result<Self> {
        let known = (1..=2).contains(&tiles.blocks)
            && (32..=256).contains(&tiles.width)
            && tiles.width.is_multiple_of(32)
            && [2, 4, 6, 8].contains(&tiles.units)
            && (1..=4).contains(&tiles.resident);
        require(known, "no such tile")?;
        let warps = if tiles.sharing == Sharing::Turns { 4 } else { 8 };
        let occupancy = Occupancy { warps, blocks: tiles.resident };
        let slabs = flat.target.folded_channels().div_ceil(16).min(4 * tiles.blocks);
        let warp = WarpTile { slabs, strips: tiles.width / 32 };
        let jobs = Jobs::new(flat, epilogue, masks, tiles.job(), target)?;
        let stage = [tiles.units, jobs.stage_pixels];
        let source = Feed::new(&flat.source, tiles.packs, stage, false, occupancy.threads());

        let demands = epilogue.demands;
        let (terms, sums) = (demands.terms.min(8), demands.sums);
        let (held, storing) = match jobs.finishes_runs {
            true => (
                2 * tiles.blocks * (terms + sums),
                8 * (2 + terms + sums + demands.loaded_bytes.min(6)),
            ),
            false => (0, 16 + 8 * terms),
        };
        // Past four strips, the compiler spills addresses unless it is left more.
        let addresses = 8 + 3 * warp.strips.saturating_sub(4);
        let multiplying = 4 * warp.loads() + addresses + source.registers();
        occupancy.check_registers(4 * warp.products() + held + 28 + multiplying.max(storing))?;
        let stages = divide_shared_memory(&jobs, &source, occupancy, target)?;
        Ok(Self { jobs, occupancy, warp, source, stages })
    }

    /// One for each job, unless they gather sums.
    pub fn blocks(&self, target: Target) -> Result<usize> {
        let Self { jobs, occupancy, .. } = self;
        if jobs.carries_epilogue && jobs.epilogue.demands.sums > 0 {
            // Every block leaves a part for each image. More waves even out what others take of the GPU.
            let waves = if jobs.epilogue.images > 1 { 1 } else { 3 };
            return Ok(jobs
                .looping_blocks(waves * occupancy.blocks * target.gpu.multiprocessors, |_| true));
        }
        require(jobs.count() < 1 << 31, "the grid is too large").map(|()| jobs.count())
    }
}

/// Takes the longest steps that fit, with three stages if a step is too short to hide a load.
fn divide_shared_memory(
    jobs: &Jobs,
    source: &Feed,
    occupancy: Occupancy,
    target: Target,
) -> Result<Stages> {
    let staging = occupancy.warps / 4 * jobs.scatter.staging_bytes();
    let with = |taps: usize, weights: usize| {
        let groups = jobs.flat.taps() / taps;
        // Copies run as far ahead as those of the weights, and a masked chunk may be one step.
        let fewest_steps = if jobs.masks.is_some() { 1 } else { groups };
        let ahead = if source.is_gathered() { 1 } else { (weights - 1).div_ceil(fewest_steps) };
        let sources = (ahead + 1).min(jobs.split.steps);
        let bytes = sources * source.bytes + weights * taps * jobs.tap_bytes();
        Stages { source: sources, weights, taps, bytes: bytes.max(staging) }
    };
    let most_taps = jobs.taps_within(MOST_STEP_UNITS / jobs.tile.units * jobs.tap_bytes());
    let choices = (1..=most_taps).rev().filter(|&taps| jobs.flat.taps().is_multiple_of(taps));
    let choices = choices.flat_map(|taps| {
        let steps = jobs.split.steps * jobs.flat.taps() / taps;
        let wanted = (1 + 16_usize.div_ceil(taps * jobs.tile.units)).min(4).min(steps).max(2);
        (2..=wanted).rev().map(move |weights| with(taps, weights))
    });
    let room = occupancy.shared_bytes(target);
    { choices }
        .find(|stages| stages.bytes <= room)
        .ok_or(crate::Error::Inapplicable("the stages do not fit"))
}
