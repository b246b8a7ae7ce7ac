//! The host's side of `common/lined/finish_filters.cu`, which puts a weight gradient in PyTorch's order.

use crate::cuda::families::common::{Target, UNIT_BYTES, common_power_of_two, unit_elements};
use crate::cuda::program::{Buffer, Grid, Launch};
use crate::problem::{Numerics, Operand};

const MOST_WARPS: usize = 16;

/// Sums `[filter, tap, padded channel]` for a result `[filter, channel, tap]`.
#[derive(Debug, Clone, Copy)]
pub struct SumsByTaps {
    pub numerics: Numerics,
    pub filters: usize,
    pub taps: usize,
    pub channels: usize,
    pub padded_channels: usize,
}

impl SumsByTaps {
    /// A line of each, of a warp's units and one more, must fit in shared memory.
    pub fn most_taps(target: Target) -> usize {
        (target.gpu.shared_bytes / (33 * UNIT_BYTES)).min(384)
    }

    pub fn elements(&self) -> usize {
        self.filters * self.taps * self.padded_channels
    }

    /// Roughly the time that sums which were not split take. Others have to be added anyway.
    pub fn unsplit_cycles(&self, target: Target) -> f64 {
        target.costs.packing.filters_launch
            + target.memory_cycles(2 * self.elements() * self.numerics.dtype.bytes())
    }

    /// `sums` has float32 for each split or, if there is only one, the result's type.
    pub fn finish(&self, sums: Buffer, splits: usize, target: Target) -> Launch {
        let Self { numerics, filters, taps, channels, padded_channels } = *self;
        let unit = unit_elements(numerics);
        let block_channels = 32 * if splits > 1 { 4 } else { unit };
        let channel_blocks = channels.div_ceil(block_channels);
        let file = "common/lined/finish_filters.cu";
        let mut launch = target.launch("finish_filters", file, numerics, splits * self.elements());
        launch
            .constant("SPLIT", splits > 1)
            .constant("TAPS", taps)
            .constant("VECTOR", common_power_of_two(unit, [channels * taps]))
            .pointer("sums", if splits > 1 { "const float" } else { "const Element" }, sums)
            .pointer("result", "Element", Operand::Weight)
            .value("splits", splits)
            .value("elements", self.elements())
            .value("channels", channels)
            .value("padded_channels", padded_channels)
            .value_divisor("channel_blocks", channel_blocks);
        let warps = taps.div_ceil(taps.div_ceil(MOST_WARPS));
        let shared_bytes = taps * (block_channels * numerics.dtype.bytes() + UNIT_BYTES);
        launch.finish(Grid::new(filters * channel_blocks, 32 * warps, shared_bytes))
    }
}
