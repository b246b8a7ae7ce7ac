//! The host's side of `common/flat/scatter.cuh` and `plane_store.cuh`: who stores what, at what cost.

use super::gather::lines_touched;
use super::view::View;
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::families::common::target::{Target, UNIT_BYTES, WARPGROUP};
use crate::error::require;

/// A warpgroup's stores of 64 folded channels.
#[derive(Debug, Clone, Copy)]
pub struct Scatter {
    view: View,
    /// Of a value in shared memory.
    staged_bytes: usize,
    /// Whether `stmatrix` stages the values.
    by_matrices: bool,
    pub line_threads: usize,
    /// The bytes of a channel's pixels, if they are staged whole.
    realigned_bytes: Option<usize>,
}

impl Scatter {
    /// Of realigned tiles: a sector of the narrowest elements.
    pub const OVERLAP: usize = 16;

    /// With `owns_channels`, a warp lies as `common/fusion/warp_channels.cuh` wants it, if it can.
    pub fn new(view: &View, staged_bytes: usize, owns_channels: bool, target: Target) -> Self {
        let fewest = WARPGROUP * view.vector * staged_bytes / 128;
        let adjoining = (view.run / view.adjacent).next_power_of_two().min(8);
        let adjoining = if owns_channels { 8 } else { adjoining };
        let line_threads = if view.lines_adjoin() { fewest.max(adjoining) } else { fewest };
        let by_matrices =
            target.gpu.is_hopper() && staged_bytes == 2 && [1, 8].contains(&view.adjacent);
        Self { view: *view, staged_bytes, by_matrices, line_threads, realigned_bytes: None }
    }

    /// By `common/flat/plane_store.cuh`, for `width` pixels.
    pub fn realigning(self, width: usize, target: Target) -> Result<Self> {
        let suits = self.view.has_loose_planes() && target.sizes == Sizes::Fixed;
        require(suits && width > 2 * Self::OVERLAP, "the tile cannot be realigned")?;
        Ok(Self { realigned_bytes: Some(width * self.staged_bytes), ..self })
    }

    /// Whether a fragment's lanes should each hold two adjacent channels. `stmatrix` transposes
    /// whole units instead.
    pub fn pairs_rows(&self) -> bool {
        self.view.adjacent > 1 && !self.by_matrices
    }

    /// A line of one batch. Its margin spreads the lines over the banks, for the fragments' stores
    /// or, where neighbouring lanes read different lines, for those loads.
    pub fn line_bytes(&self) -> usize {
        if let Some(bytes) = self.realigned_bytes {
            return bytes.next_multiple_of(128) + UNIT_BYTES;
        }
        let (adjacent, bytes) = (self.view.adjacent, self.staged_bytes);
        128 * adjacent + if self.view.lines_adjoin() { 16 } else { (8 * adjacent * bytes).min(64) }
    }

    /// The shared memory of one batch.
    pub fn staging_bytes(&self) -> usize {
        64 / self.view.adjacent * self.line_bytes()
    }

    /// Roughly the cycles for `width` pixels.
    pub fn cycles(&self, width: usize, is_padded: bool, target: Target) -> f64 {
        let costs = &target.costs.scatter;
        let view = &self.view;
        if self.realigned_bytes.is_some() {
            let in_later_images = (width as f64 / (2 * view.plane()) as f64).min(1.0);
            let staging = costs.plane_staging + if is_padded { costs.plane_padding } else { 0.0 };
            return costs.plane_lines
                + (staging + costs.plane_rest * in_later_images) * width as f64;
        }
        let batches = (width * self.staged_bytes).div_ceil(128) as f64;
        let warp_stores =
            (64 * width * view.bytes * view.span()) as f64 / (32 * view.access_bytes()) as f64;
        let lines = lines_touched(view, self.line_threads, WARPGROUP, target);
        let staging =
            width as f64 * if self.by_matrices { costs.matrix_staging } else { costs.staging };
        let placing = if view.is_irregular() { costs.placing } else { 0.0 };
        // Stores with gaps between the lanes leave L2 to merge parts of sectors.
        let gaps = if !view.lines_adjoin() && view.lane_bytes() > view.access_bytes() {
            costs.gaps
        } else if view.has_narrow_runs() {
            costs.narrow_runs
        } else {
            0.0
        };
        costs.batch * batches
            + staging
            + warp_stores * (costs.store + placing + (costs.line + gaps) * lines)
    }
}
