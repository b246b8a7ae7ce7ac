//! Split-K: sums that are cut across blocks, and added in a fixed order by a second launch.

use super::target::{Target, UNIT_BYTES, uses_tensor_cores};
use crate::Result;
use crate::cuda::program::{Grid, Launch, LaunchBuilder};
use crate::error::require;
use crate::problem::Numerics;

/// The threads of a block that adds splits.
const THREADS: usize = 256;
const RESIDENT_THREADS: usize = 2048;
const MOST_SLICES: usize = 16;

/// Ends the launch that adds `splits` parts of each of `runs` runs, by `common/split_k/add_parts.cuh`.
///
/// It starts while the product ends, so its blocks go to the first multiprocessors to be free. Unless
/// they are enough to fill the GPU, those few would do all the work.
pub fn adding(mut launch: LaunchBuilder, splits: usize, runs: usize, target: Target) -> Launch {
    let filling = (target.gpu.multiprocessors * RESIDENT_THREADS).div_ceil(runs);
    let lanes = THREADS / filling.min(splits / 2).clamp(1, MOST_SLICES).next_power_of_two();
    launch.value("splits", splits).value("lanes", lanes);
    launch.finish(Grid::new(runs.div_ceil(lanes), THREADS, THREADS * UNIT_BYTES))
}

/// A sum of `steps` steps, cut into nearly equal runs, none of them empty.
#[derive(Debug, Clone, Copy)]
pub struct Split {
    pub count: usize,
    pub steps: usize,
}

impl Split {
    pub fn new(steps: usize, wanted: usize) -> Self {
        let each = steps.div_ceil(wanted.clamp(1, steps));
        Self { count: steps.div_ceil(each), steps: each }
    }

    /// Of at `most` splits, those that make whole waves of the tiles, and as few waves as keep a sum
    /// of `depth` terms accurate.
    pub fn filling(
        [tiles, wave]: [usize; 2],
        steps: usize,
        (numerics, depth): (Numerics, usize),
        most: usize,
    ) -> Result<Self> {
        let fewest = fewest_splits(numerics, depth);
        require(most >= fewest, "the partial sums take too much workspace")?;
        let filling = (fewest * tiles).next_multiple_of(wave) / tiles;
        Ok(Self::new(steps, filling.min(most).min(steps.div_ceil(2)).max(fewest)))
    }
}

/// The fewest splits that keep a sum of `depth` terms accurate. Tensor cores truncate as they add,
/// so their error grows with the length of one run, and faster than that of rounded sums.
pub fn fewest_splits(numerics: Numerics, depth: usize) -> usize {
    match numerics.dtype.bytes() {
        8 => 1,
        _ if uses_tensor_cores(numerics) => depth.div_ceil(1 << 15),
        _ => depth.div_ceil(1 << 14),
    }
}
