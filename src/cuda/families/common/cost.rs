//! The terms that the families' cost models share.

use super::fusion::Epilogue;
use super::target::Target;
use crate::problem::ConvProblem;

/// The time of activities that overlap. They also get in each other's way, so near ties cost more.
pub fn slowest<const N: usize>(cycles: [f64; N]) -> f64 {
    cycles.iter().map(|cycles| cycles.powi(8)).sum::<f64>().sqrt().sqrt().sqrt()
}

impl Target<'_> {
    /// The cycles for one multiprocessor to draw `bytes` from L2, while the others do too.
    pub fn l2_cycles(self, bytes: f64) -> f64 {
        bytes / self.costs.common.l2_rate
    }

    /// The cycles for the whole GPU to move `bytes` to or from its memory.
    pub fn memory_cycles(self, bytes: usize) -> f64 {
        bytes as f64 / self.costs.common.memory_rate
    }

    /// The cycles to add up `splits` parts of `sums` sums.
    pub fn adding_cycles(self, splits: usize, sums: usize) -> f64 {
        if splits > 1 {
            self.costs.common.adding_launch + (splits * sums) as f64 / self.costs.common.adding_rate
        } else {
            0.0
        }
    }

    /// The cycles that one warpgroup spends on the steps of `elements` elements, beyond those of a bias
    /// and a `relu`. A gate's hide behind its two products.
    pub fn epilogue_cycles(self, epilogue: &Epilogue, elements: usize) -> f64 {
        let placing = if epilogue.wants_runs() { self.costs.common.placing } else { 0.0 };
        let instructions = (epilogue.demands.instructions - 2.0).max(0.0) + placing;
        if epilogue.fusion.is_gated() {
            0.0
        } else {
            elements as f64 * instructions / self.costs.common.epilogue_rate
        }
    }

    /// The cycles of a pass over a convolution's source, for a prologue that its kernel does not carry.
    pub fn first_pass_cycles(self, conv: &ConvProblem, is_carried: bool) -> f64 {
        let bytes = conv.span(conv.source()) * conv.numerics.dtype.bytes();
        let pass = self.costs.common.second_pass_launch + self.memory_cycles(2 * bytes);
        if conv.prologue.is_plain() || is_carried { 0.0 } else { pass }
    }

    /// The cycles of a pass over the result, for an epilogue that its kernel does not carry.
    pub fn second_pass_cycles(self, epilogue: &Epilogue, is_carried: bool) -> f64 {
        let passes = if epilogue.fusion.returns_value() { 1 } else { 2 };
        let is_needed = epilogue.fusion.may_need_own_pass() && !is_carried;
        if is_needed {
            self.costs.common.second_pass_launch
                + self.memory_cycles(passes * epilogue.result_bytes())
        } else {
            0.0
        }
    }
}
