//! The tiles of `ampere_matmul/matmul.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cuda::families::common::ampere::{Occupancy, WarpTile, swizzled_bytes};
use crate::cuda::families::common::lined::{LinedGemm, Source};
use crate::cuda::families::common::split_k::Split;
use crate::cuda::families::common::{Target, unit_elements};
use crate::error::require;

/// A block's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmpereMatmulTiles {
    pub rows: usize,
    /// Of each weight.
    pub columns: usize,
    /// The 16-byte units of depth in one stage.
    pub depth_units: usize,
    /// Along the rows, and along the columns.
    pub warps: [usize; 2],
    /// The blocks that a multiprocessor runs at once.
    pub resident: usize,
    /// The blocks that share each sum.
    pub splits: usize,
}

impl AmpereMatmulTiles {
    pub fn occupancy(&self) -> Occupancy {
        Occupancy { warps: self.warps[0] * self.warps[1], blocks: self.resident }
    }

    pub fn warp(&self, product: &LinedGemm) -> WarpTile {
        let strips = product.products * self.columns / self.warps[1] / 8;
        WarpTile { slabs: self.rows / self.warps[0] / 16, strips }
    }

    /// How many tiles cover the rows, and the columns.
    pub fn counts(&self, product: &LinedGemm) -> [usize; 2] {
        [product.rows.div_ceil(self.rows), product.columns.div_ceil(self.columns)]
    }

    pub fn split(&self, product: &LinedGemm) -> Split {
        let steps = product.depth.div_ceil(self.depth_units * unit_elements(product.numerics));
        product.split(steps, self.splits)
    }

    pub fn blocks(&self, product: &LinedGemm) -> usize {
        let tiles = self.counts(product).iter().product::<usize>();
        tiles * product.phase_count() * self.split(product).count
    }

    /// For each factor: the lines that a thread has in a stage, and its units in each.
    pub fn copies(&self, product: &LinedGemm) -> [[usize; 2]; 2] {
        let unit = unit_elements(product.numerics);
        [0, 1].map(|factor| {
            let outer = [self.rows, self.columns][factor];
            let [lines, units] = match product.transposed[factor] {
                true => [self.depth_units * unit, outer / unit],
                false => [outer, self.depth_units],
            };
            let lanes = units.next_power_of_two().min(8);
            [(lines * lanes).div_ceil(self.occupancy().threads()), units.div_ceil(lanes)]
        })
    }

    /// A thread keeps the offset and the coordinates of each of its windows, and of its taps if those stay,
    /// and some addresses in the other factor.
    fn window_registers(&self, product: &LinedGemm) -> usize {
        let copies = self.copies(product);
        let of = |factor: usize| match product.sources[factor] {
            Source::Windows(_) if product.transposed[factor] => {
                3 * (copies[factor][0] + copies[factor][1])
            }
            Source::Windows(_) => 3 * copies[factor][0],
            _ => copies[factor][0] / 2,
        };
        // Transposed TF32 fragments come by several loads, each with its address.
        let paired = if product.numerics.tf32 && product.transposed == [true; 2] { 8 } else { 0 };
        product.windows().map_or(0, |_| of(0) + of(1) + paired)
    }

    /// The ring's length and the block's shared memory, or why the tile cannot run.
    pub fn stages(&self, product: &LinedGemm, target: Target) -> Result<(usize, usize)> {
        let is_shared_out = |size: usize, warps: usize| {
            [1, 2, 4, 8].contains(&warps) && (1..=4).any(|n| size == 16 * n * warps)
        };
        let known = is_shared_out(self.rows, self.warps[0])
            && is_shared_out(self.columns, self.warps[1])
            && (2..=8).contains(&self.occupancy().warps)
            && [4, 8, 16].contains(&self.depth_units)
            && (1..=4).contains(&self.resident);
        require(known, "no such tile")?;
        let (occupancy, warp, demands) =
            (self.occupancy(), self.warp(product), product.epilogue.demands);
        let storing =
            8 * (2 + product.products + demands.terms.min(8) + demands.loaded_bytes.min(8));
        let loading = 8 * warp.loads() + 16 + self.window_registers(product);
        occupancy.check_registers(4 * warp.products() + storing.max(loading) + 28)?;

        let unit = unit_elements(product.numerics);
        let bytes = |outer: usize, transposed| match transposed {
            true => swizzled_bytes(outer / unit, self.depth_units * unit),
            false => swizzled_bytes(self.depth_units, outer),
        };
        let stage = bytes(self.rows, product.transposed[0])
            + product.products * bytes(self.columns, product.transposed[1]);
        let staging =
            occupancy.warps * 16 * 8 * (warp.strips + product.products) * size_of::<f32>();
        let room = occupancy.shared_bytes(target);
        let stages = (room / stage).min(2 + 32 / self.depth_units);
        require(stages >= 2 && staging <= room, "the stages do not fit")?;
        Ok((stages, staging.max(stages * stage)))
    }
}
