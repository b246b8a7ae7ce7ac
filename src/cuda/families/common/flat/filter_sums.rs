//! A weight gradient's partial sums, and `common/flat/finish_weight_grad.cu`, which adds them.

use super::form::Flat;
use crate::cuda::families::common::split_k::adding;
use crate::cuda::families::common::target::Target;
use crate::cuda::program::{Buffer, Launch};
use crate::problem::Operand;

/// `[split][merged group][column / 8][row][column % 8]` in float32. A column is a filter, and
/// `common/flat/filter_rows.cuh` has the rows.
#[derive(Debug, Clone, Copy)]
pub struct FilterSums {
    pub flat: Flat,
    pub rows: usize,
    pub columns: usize,
    pub splits: usize,
}

impl FilterSums {
    pub fn bytes(&self) -> usize {
        self.splits * self.flat.groups() * self.rows * self.columns * size_of::<f32>()
    }

    pub fn finish(&self, partials: Buffer, target: Target) -> Launch {
        let flat = &self.flat;
        let conv = &flat.conv;
        let runs = conv.groups * 2 * conv.out_channels.div_ceil(8) * conv.in_channels * conv.taps();
        let file = "common/flat/finish_weight_grad.cu";
        let mut launch = target.launch("finish_weight_grad", file, conv.numerics, self.bytes() / 4);
        flat.describe_filter(&mut launch);
        let strides = conv.weight.strides;
        launch
            .constant("MERGED", flat.folding.merged)
            .constant("FILTERS", conv.out_channels)
            .constant("FILTERS_FASTEST", strides[0] == 1)
            .constant("CHANNELS_FASTEST", strides[1] == 1)
            .nested("Source", "source", |launch| flat.source.describe_folding(launch))
            .pointer("partials", "const float", partials)
            .pointer("result", "Element", Operand::Weight)
            .fixed_list("stride", &strides)
            .fixed("groups", conv.groups)
            .value("rows", self.rows)
            .value("columns", self.columns);
        adding(launch, self.splits, runs, target)
    }
}
