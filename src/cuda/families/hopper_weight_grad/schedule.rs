//! The tiles of `hopper_weight_grad/weight_grad.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cuda::families::common::flat::{
    FilterTile, FilterTiles, Flat, Folding, Gather, SHARED_BYTES_WITH_GATHERS,
};
use crate::cuda::families::common::hopper::{BARRIER_BYTES, Registers};
use crate::cuda::families::common::{Target, UNIT_BYTES, WARPGROUP, unit_elements};
use crate::error::require;

/// A block's share of the gradient. The pixels are split so that the blocks fill the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightGradTiles {
    pub folding: Folding,
    pub consumers: usize,
    /// Each consumer's blocks of 64 rows.
    pub blocks: usize,
    /// The output channels.
    pub width: usize,
    /// Of one stage.
    pub pixels: usize,
    /// The warpgroups that gather. With none, launches of their own pack both tensors first.
    pub teams: usize,
}

/// All that follows from a flat convolution and its tiles.
pub struct WeightGradSchedule<'a> {
    pub filters: FilterTiles<'a>,
    pub tiles: WeightGradTiles,
    pub bands: usize,
    /// Of each band.
    pub source_pixels: usize,
    /// For the source and the target.
    pub gathers: [Gather; 2],
    pub registers: Registers,
    pub target_pitch: usize,
    pub stage_bytes: usize,
    pub stages: usize,
}

impl<'a> WeightGradSchedule<'a> {
    pub fn new(flat: &'a Flat, tiles: &WeightGradTiles, target: Target) -> Result<Self> {
        let conv = &flat.conv;
        let unit = unit_elements(conv.numerics);
        let known = (1..=3).contains(&tiles.consumers)
            && (1..=5).contains(&tiles.blocks)
            && (8..=256).contains(&tiles.width)
            && tiles.width.is_multiple_of(8)
            && (1..=512).contains(&tiles.pixels)
            && tiles.pixels.is_multiple_of(4 * unit)
            && tiles.teams <= 3;
        require(known, "no such tile")?;
        let WeightGradTiles { width, pixels, .. } = *tiles;
        let (rows, packs) = (tiles.consumers * tiles.blocks * 64, [tiles.teams == 0; 2]);
        let filters =
            FilterTiles::new(flat, FilterTile { rows, width, pixels, packs, resident: 1 }, target)?;
        let source_groups = filters.source_groups();
        let halo = flat.halo(target.sizes);
        let (lines, band) = (
            flat.axes[0].taps * flat.axes[1].taps,
            tiles.pixels + flat.lead + flat.axes[2].reach(),
        );
        let (bands, source_pixels) = match tiles.teams == 0 && lines * band < tiles.pixels + halo {
            true => (lines, band.next_multiple_of(flat.source.vector)),
            false => (1, tiles.pixels + halo),
        };
        let gathers = [
            Gather::new(&flat.source, source_groups, source_pixels, WARPGROUP),
            Gather::new(&flat.target, tiles.width / unit, tiles.pixels, WARPGROUP),
        ];
        // Channels-last TF32 is stored one channel at a time, each through an address of its own.
        let addresses = if conv.numerics.tf32 && flat.target.lines_adjoin() { 12 } else { 0 };
        let loaded: usize = gathers.iter().map(Gather::registers).sum();
        let gathered = if tiles.teams == 0 { 0 } else { loaded + addresses };
        let held = tiles.blocks * (tiles.width / 2 + 8) + 32;
        let registers =
            Registers::divide(tiles.consumers, tiles.teams, tiles.width, held, gathered)?;

        let (target_lines, target_pitch) = match conv.numerics.tf32 {
            true => (tiles.pixels / 4, tiles.width + 1),
            false => (tiles.width / unit, gathers[1].pitch()),
        };
        let stage_bytes =
            (source_groups * bands * gathers[0].pitch() + target_lines * target_pitch) * UNIT_BYTES;
        let limit = if tiles.teams == 0 { usize::MAX } else { SHARED_BYTES_WITH_GATHERS };
        let stages = ((target.gpu.shared_bytes.min(limit) - BARRIER_BYTES) / stage_bytes).min(8);
        require(stages >= 3, "the tile leaves too few stages")?;
        Ok(Self {
            filters,
            tiles: *tiles,
            bands,
            source_pixels,
            gathers,
            registers,
            target_pitch,
            stage_bytes,
            stages,
        })
    }
}
