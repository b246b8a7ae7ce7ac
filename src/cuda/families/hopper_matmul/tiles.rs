//! The tiles of `hopper_matmul/matmul.cu`, and all that follows from them.

use serde::{Deserialize, Serialize};

use crate::cuda::families::common::hopper::{BARRIER_BYTES, LINE_BYTES, MOST_STAGES};
use crate::cuda::families::common::lined::{LinedGemm, Source};
use crate::cuda::families::common::split_k::Split;
use crate::cuda::families::common::{Target, common_power_of_two};
use crate::error::require;
use crate::{Error, Result};

const SLOT_BYTES: usize = 16 * LINE_BYTES;
pub const TILE_ROWS: [usize; 6] = [16, 32, 64, 128, 192, 256];

/// A block's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MatmulTiles {
    pub rows: usize,
    /// Of each weight.
    pub columns: usize,
    /// Whether each of two consumers owns every other tile, instead of half of each.
    pub alternate: bool,
    pub shared: Shared,
    /// The blocks that share each sum.
    pub splits: usize,
}

/// What the two blocks of a cluster have in common: a factor that they load once, or a tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shared {
    None,
    Input,
    Weight,
    /// Each has half of the depth: see `hopper_matmul/halves.cuh`.
    Sums,
}

/// How a tile is finished: see `Storing` in `common/types.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storing {
    Boxes,
    Runs,
    Pairs,
    Swapped,
}

/// A block's shared memory.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub stages: usize,
    /// Of each consumer warp, for its stores and its epilogue's loads.
    pub slots: usize,
    /// The runs by which those loads are ahead.
    pub ahead: usize,
    pub bytes: usize,
}

impl MatmulTiles {
    pub fn consumers(&self) -> usize {
        if self.alternate || self.rows > 64 { 2 } else { 1 }
    }

    pub fn cluster(&self) -> usize {
        if self.shared == Shared::None { 1 } else { 2 }
    }

    pub fn image_tiles(&self, product: &LinedGemm) -> usize {
        (product.rows / product.images()).div_ceil(self.rows)
    }

    /// How many of a cluster's tiles cover the rows, and the columns.
    pub fn counts(&self, product: &LinedGemm) -> [usize; 2] {
        let doubled = |size, by| if self.shared == by { 2 * size } else { size };
        [
            (product.images() * self.image_tiles(product)).div_ceil(doubled(1, Shared::Weight)),
            product.columns.div_ceil(doubled(self.columns, Shared::Input)),
        ]
    }

    /// The parts that a second launch adds, and each block's steps.
    pub fn split(&self, product: &LinedGemm) -> Split {
        let halves = if self.shared == Shared::Sums { 2 } else { 1 };
        product.split(product.depth.div_ceil(halves * product.line()), self.splits)
    }

    /// The outer indices in a line of the input and of each weight, if they are transposed. Half
    /// lines load no column that the tile lacks.
    pub fn panels(&self, product: &LinedGemm) -> [usize; 2] {
        let line = product.line();
        let may_halve = product.transposed[1]
            && !matches!(product.sources[1], Source::Windows(_) | Source::Planes(_));
        [line, if may_halve && self.columns % line == line / 2 { line / 2 } else { line }]
    }

    /// The TMA boxes of the input, and of each weight. A shared factor needs one for each block.
    pub fn boxes(&self, product: &LinedGemm) -> [usize; 2] {
        let halved =
            [self.shared == Shared::Input, self.shared == Shared::Weight && product.products == 1];
        let fewest = |i: usize| 1 + usize::from(halved[i]);
        [0, 1].map(|i| match product.transposed[i] {
            true => [self.rows, self.columns][i].div_ceil(self.panels(product)[i]).max(fewest(i)),
            false => fewest(i),
        })
    }

    /// Of all the weights. A transposed one comes in whole panels, of which the last may be part used.
    pub fn loaded_columns(&self, product: &LinedGemm) -> usize {
        let panel = if product.transposed[1] { self.panels(product)[1] } else { 1 };
        self.columns.next_multiple_of(panel) * product.products
    }

    pub fn storing(&self, product: &LinedGemm) -> Storing {
        match () {
            _ if product.swapped => Storing::Swapped,
            _ if product.epilogue.needs_only_sums() || self.split(product).count > 1 => {
                Storing::Boxes
            }
            _ if product.has_aligned_rows() => Storing::Runs,
            _ => Storing::Pairs,
        }
    }

    /// Roughly. A lane has the terms and sums of eight channels beside its share of the tile.
    pub fn spilled_registers(&self, product: &LinedGemm) -> usize {
        const SPARE_REGISTERS: usize = 176;
        let demands = product.epilogue.demands;
        let sharers = if self.alternate { 1 } else { self.consumers() };
        let tile = self.rows.div_ceil(64) / sharers * self.columns * product.products / 2;
        match self.storing(product) {
            Storing::Runs => {
                (tile + 8 * (demands.terms + demands.sums)).saturating_sub(SPARE_REGISTERS)
            }
            _ => 0,
        }
    }

    /// The bytes, up to a line, on which a tile's rows start in the result.
    pub fn row_alignment(&self, product: &LinedGemm) -> usize {
        let pitch = product.planes().map_or(product.columns, |planes| planes.pixels);
        let steps = [pitch, self.columns.min(product.columns)];
        common_power_of_two(product.line(), steps) * product.numerics.dtype.bytes()
    }

    pub fn stores_by_tma(&self, product: &LinedGemm) -> bool {
        self.storing(product) == Storing::Boxes
            && self.split(product).count == 1
            && product.phase_count() == 1
            && product.has_aligned_rows()
            && self.columns >= product.line()
    }

    /// Whether each block has the same columns in all its tiles, and so the same terms and sums.
    pub fn keeps_columns(&self, product: &LinedGemm, target: Target) -> bool {
        let (epilogue, [_, column_tiles]) = (&product.epilogue, self.counts(product));
        self.storing(product) == Storing::Runs
            && (epilogue.fusion.may_need_own_pass() || epilogue.demands.terms > 0)
            && column_tiles * self.cluster() <= target.gpu.multiprocessors
    }

    /// The tiles that follow each other down the rows. A wave reads least when it makes a square.
    pub fn band_rows(&self, product: &LinedGemm, target: Target) -> usize {
        let [row_tiles, _] = self.counts(product);
        match self.keeps_columns(product, target) {
            true => 1,
            false => (2048 / product.rows.div_ceil(row_tiles)).clamp(1, row_tiles),
        }
    }

    pub fn can_carry(&self, product: &LinedGemm, target: Target) -> bool {
        self.keeps_columns(product, target) && product.epilogue.may_be_carried()
    }

    /// Divides shared memory between the stages and the stores.
    pub fn room(&self, product: &LinedGemm, target: Target) -> Result<Room> {
        let stage_bytes = (self.rows + self.loaded_columns(product)) * LINE_BYTES;
        let with = |slots: usize, ahead| {
            let fixed = self.consumers() * 4 * slots * SLOT_BYTES + BARRIER_BYTES;
            let stages =
                (target.gpu.shared_bytes.saturating_sub(fixed) / stage_bytes).min(MOST_STAGES);
            Room { stages, slots, ahead, bytes: fixed + stages * stage_bytes }
        };
        let room = if self.storing(product) == Storing::Runs {
            let units = product.epilogue.demands.loaded_units;
            let with_ring = |ahead: usize| with(product.products + ahead * units / 4, ahead);
            // A short mainloop leaves its room to the epilogue's loads.
            let wanted = if self.split(product).steps > 4 { 4 } else { 3 };
            let fitting = [8, 4].map(with_ring).into_iter().find(|room| room.stages >= wanted);
            fitting.ok_or(Error::Inapplicable("the epilogue leaves too few stages"))?
        } else if self.stores_by_tma(product) {
            // Spare memory goes to the stores, which then wait for each other less.
            let rooms = (1..=4).rev().map(|slots| with(slots, 1));
            rooms
                .into_iter()
                .find(|room| room.stages >= with(2, 1).stages.min(6))
                .unwrap_or(with(1, 1))
        } else {
            with(1, 1)
        };
        let sent_bytes = self.rows.max(64) * self.columns * product.products * size_of::<f32>() / 2;
        let has_inbox = self.shared != Shared::Sums || sent_bytes <= room.stages * stage_bytes;
        require(room.stages >= 3 && has_inbox, "the tile leaves too few stages").map(|()| room)
    }

    pub fn jobs(&self, product: &LinedGemm) -> usize {
        self.counts(product).iter().product::<usize>() * self.split(product).count
    }

    /// Whether each cluster has one split of one tile, and takes its stages in turns with the other
    /// splits. Stages that lay side by side in a factor's lines would share their pages of memory.
    pub fn shares_depth(&self, product: &LinedGemm, target: Target) -> bool {
        self.split(product).count > 1
            && product.transposed == [true; 2]
            && self.jobs(product) == self.clusters(product, target)
    }

    /// The clusters of the grid. It is persistent, unless they share sums.
    pub fn clusters(&self, product: &LinedGemm, target: Target) -> usize {
        if self.shared == Shared::Sums {
            return self.jobs(product);
        }
        let step = if self.keeps_columns(product, target) { self.counts(product)[1] } else { 1 };
        let room = (target.gpu.multiprocessors / self.cluster()).max(1);
        self.jobs(product).min(room / step * step)
    }

    pub fn check(&self, product: &LinedGemm) -> Result<()> {
        require(
            TILE_ROWS.contains(&self.rows) && (8..=256).contains(&self.columns),
            "no such tile",
        )?;
        require(self.rows >= product.rows.min(64), "a tile under 64 rows must hold every row")?;
        let width = self.columns * product.products;
        let sharers = if self.alternate { 1 } else { self.consumers() };
        let blocks = self.rows.div_ceil(64);
        require(blocks.is_multiple_of(sharers), "the consumers cannot share the rows")?;
        let sums = blocks / sharers * (width + if product.swapped { 16 } else { 0 });
        let demands = product.epilogue.demands;
        // In half registers: what a lane holds of each box's channels, and the places of its loads.
        let for_runs = match self.storing(product) {
            Storing::Runs => {
                4 * self.columns.div_ceil(64) * (demands.terms + demands.sums).min(8)
                    + 56 * demands.loaded_units.min(1)
            }
            _ => 0,
        };
        require(
            width <= 256 && sums <= 384 && sums + for_runs <= 392,
            "too many sums for the registers",
        )?;
        require(self.rows >= 64 || !product.swapped, "swapped rows come in whole blocks")?;
        let is_unsplit = self.split(product).count == 1;
        let has_halves = is_unsplit && product.phase_count() == 1 && product.depth > product.line();
        require(self.shared != Shared::Sums || has_halves, "the depth has no two halves")?;
        let stores_planes = is_unsplit && self.columns.is_multiple_of(product.line());
        require(product.planes().is_none() || stores_planes, "planes are stored in whole boxes")?;
        let boxes = self.boxes(product);
        let is_whole = |i: usize, outer: usize| {
            outer.is_multiple_of(
                boxes[i] * if product.transposed[i] { self.panels(product)[i] } else { 8 },
            )
        };
        // A panel must not reach from one tap into the next, nor leave a gap between two weights.
        let may_cut = product.products == 1 && !matches!(product.sources[1], Source::Windows(_));
        let columns = if may_cut { self.loaded_columns(product) } else { self.columns };
        require(
            is_whole(0, self.rows) && is_whole(1, columns) && self.columns.is_multiple_of(8),
            "the tile is no whole number of TMA boxes",
        )
    }
}
