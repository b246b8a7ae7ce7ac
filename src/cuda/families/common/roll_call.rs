//! The host's side of `common/hopper/share.cuh`: who takes the work of a block that cannot start.

use super::split_k::fewest_splits;
use super::target::Target;
use crate::cuda::program::{Buffer, Grid, LaunchBuilder, Program};
use crate::problem::Numerics;

/// `Roll` in the kernel.
const MOST_BLOCKS: usize = 160;
const ROLL_BYTES: usize = 32 + 16 * MOST_BLOCKS;
/// By then the roll has been called, and a producer that runs ahead has not had to wait for it.
const SURE_CYCLES: f64 = 14_000.0;
/// From one block's end to the first product of the next on its multiprocessor.
const HANDOVER_CYCLES: f64 = 5_000.0;

/// What a persistent grid divides.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub items: usize,
    /// Item `i` must go to a cluster `c` with `i % teams == c % teams`.
    pub teams: usize,
    /// The fewest clusters that can take a whole team's items. `None` keeps every share as it is.
    pub quorum: Option<usize>,
    /// Roughly the kernel's time.
    pub cycles: f64,
}

impl Work {
    /// Tiles of a result. Sums by channel round by the way that those are divided.
    pub fn quorum_of_tiles(numerics: Numerics, has_sums: bool) -> Option<usize> {
        (!(numerics.deterministic && has_sums)).then_some(1)
    }

    /// The stages of a sum of `depth` terms, whose parts may grow by a seventh and stay accurate.
    pub fn quorum_of_stages(numerics: Numerics, depth: usize) -> Option<usize> {
        let fewest = fewest_splits(numerics, depth);
        (!numerics.deterministic).then_some(fewest - fewest / 8)
    }

    /// Short launches call no roll, nor do those with more than one wave of blocks.
    pub fn describe(
        &self,
        program: &mut Program,
        launch: &mut LaunchBuilder,
        grid: Grid,
        target: Target,
    ) {
        let clusters = grid.blocks / grid.cluster;
        let round = self.cycles / self.items.div_ceil(clusters) as f64;
        let sure_rounds = (SURE_CYCLES / round).ceil() as usize;
        let is_called = self.quorum.is_some()
            && (2 * grid.cluster..=target.gpu.multiprocessors.min(MOST_BLOCKS))
                .contains(&grid.blocks)
            && clusters.is_multiple_of(self.teams)
            && 2 * self.items > 3 * sure_rounds * clusters;
        let roll =
            if is_called { program.reserve(ROLL_BYTES) } else { Buffer::Workspace { offset: 0 } };
        launch
            .pointer("roll", "void", roll)
            .value("items", self.items)
            .value("sure_items", if is_called { sure_rounds * clusters } else { self.items })
            .value("teams", self.teams)
            .value("spared_rounds", sure_rounds + (HANDOVER_CYCLES / round).round() as usize)
            .value("quorum", self.quorum.unwrap_or(1));
    }
}
