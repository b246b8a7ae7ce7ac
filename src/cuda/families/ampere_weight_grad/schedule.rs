//! The tiles of `ampere_weight_grad/weight_grad.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cuda::families::common::ampere::{Feed, Occupancy, WarpTile};
use crate::cuda::families::common::flat::{FilterTile, FilterTiles, Flat, Folding};
use crate::cuda::families::common::{Target, unit_elements};
use crate::error::require;

/// A block's share of the gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmpereWeightGradTiles {
    pub folding: Folding,
    /// Along the rows, and along the output channels.
    pub warps: [usize; 2],
    /// Each warp's slabs of 16 rows.
    pub slabs: usize,
    /// Each warp's strips of 8 output channels.
    pub strips: usize,
    /// Of one stage.
    pub pixels: usize,
    /// For the input and the output's gradient: whether a launch of its own packs it first.
    pub packs: [bool; 2],
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
}

/// All that follows from a flat convolution and its tiles.
#[derive(Clone, Copy)]
pub struct AmpereWeightGradSchedule<'a> {
    pub filters: FilterTiles<'a>,
    pub occupancy: Occupancy,
    pub warp: WarpTile,
    /// The pairs of units of depth in a stage.
    pub depth: usize,
    /// For the source and the target.
    pub feeds: [Feed; 2],
    pub stages: usize,
}

impl<'a> AmpereWeightGradSchedule<'a> {
    pub fn new(flat: &'a Flat, tiles: &AmpereWeightGradTiles, target: Target) -> Result<Self> {
        let AmpereWeightGradTiles {
            warps: [row_warps, column_warps],
            slabs,
            strips,
            pixels,
            packs,
            resident,
            ..
        } = *tiles;
        let numerics = flat.conv.numerics;
        let unit = unit_elements(numerics);
        let known = [row_warps, column_warps, slabs, strips].iter().all(|n| (1..=12).contains(n))
            && (2..=12).contains(&(row_warps * column_warps))
            && (1..=32 * unit).contains(&pixels)
            && pixels.is_multiple_of(2 * unit)
            && (1..=4).contains(&resident);
        require(known, "no such tile")?;
        let occupancy = Occupancy { warps: row_warps * column_warps, blocks: resident };
        let warp = WarpTile { slabs, strips };
        let (rows, width) = (16 * row_warps * slabs, 8 * column_warps * strips);
        let filters =
            FilterTiles::new(flat, FilterTile { rows, width, pixels, packs, resident }, target)?;
        let (threads, source) =
            (occupancy.threads(), [filters.source_groups(), pixels + flat.halo(target.sizes)]);
        let feeds = [
            Feed::new(&flat.source, packs[0], source, false, threads),
            Feed::new(&flat.target, packs[1], [width / unit, pixels], numerics.tf32, threads),
        ];
        let feeding = feeds[0].registers() + feeds[1].registers();
        occupancy.check_registers(4 * warp.products() + 5 * warp.loads() + feeding + 32)?;
        // A gather has come by the end of the stage in which it starts.
        let wanted = if feeds.iter().all(Feed::is_gathered) { 2 } else { 4 };
        let stages =
            (occupancy.shared_bytes(target) / (feeds[0].bytes + feeds[1].bytes)).min(wanted);
        require(stages >= 2, "the stages do not fit")?;
        Ok(Self { filters, occupancy, warp, depth: pixels / (2 * unit), feeds, stages })
    }
}
