//! The choices that the tuner may make, and a first guess at each.

use serde::{Deserialize, Serialize};

use super::sums::MAX_TERMS;
use crate::Result;
use crate::error::require;
use crate::problem::{Axis, ConvPass, ConvProblem, MatmulProblem, Problem};

/// What the lanes of a vector hold. A product's rows count as pixels, and its columns as channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Channels of the result, from packed panels. For wide layers.
    Channels,
    /// Neighbouring pixels, read directly from the image. For few channels.
    Pixels,
    /// A convolution's groups. For depthwise layers, and others with few channels in a group.
    Groups,
    /// Terms of the sum, from weights that are read in place. For products with few rows.
    Streamed,
    /// Terms of one result's sum, from a convolution's factors in place. For huge filters.
    Dots,
    /// Channels, from a source that is read in place. For channels-last depthwise layers.
    Depthwise,
}

impl Method {
    /// Every method.
    pub const ALL: [Self; 6] =
        [Self::Channels, Self::Pixels, Self::Groups, Self::Streamed, Self::Dots, Self::Depthwise];
}

/// A method and its blocking. The sizes are upper bounds, which shrink to cut a problem evenly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuConfig {
    /// The kernel.
    pub method: Method,
    /// The rows of a task's block of results: pixels, or a weight gradient's channels and taps.
    pub rows: usize,
    /// The channels of a task's block of results.
    pub columns: usize,
    /// The terms that are staged at a time.
    pub depth: usize,
}

/// Bounds an edited configuration's scratch.
const MAX_BLOCK: usize = 1 << 20;
const MAX_DEPTH: usize = 1 << 14;
/// Past this many taps, one channel's panel of weights would outgrow the cache.
const MAX_PANEL_TAPS: usize = 4096;
/// Bounds the tables of offsets, which every method but [`Method::Dots`] keeps for each tap.
const MAX_TABLE_TAPS: usize = 1 << 18;
/// A depthwise layer with more taps reads each pixel so often that staging it pays.
const TAPS_TO_REPAY_STAGING: usize = 49;

impl CpuConfig {
    pub(super) const fn new(method: Method, rows: usize, columns: usize, depth: usize) -> Self {
        Self { method, rows, columns, depth }
    }

    pub(super) fn check(&self, problem: &Problem) -> Result<()> {
        let block = self.rows.saturating_mul(self.columns);
        require((1..=MAX_BLOCK).contains(&block), "a block holds 1 to 2^20 results")?;
        require((1..=MAX_DEPTH).contains(&self.depth), "the depth is 1 to 16,384")?;
        require(
            self.rows.max(self.columns) * self.depth <= MAX_BLOCK,
            "a staged factor holds at most 2^20 values",
        )?;
        match (self.method, problem) {
            (_, Problem::Matmul(MatmulProblem { row_norm: Some(_), .. })) => {
                require(false, "only a GPU normalises a product's rows")
            }
            (Method::Streamed, Problem::Conv(_)) => require(false, "only products are streamed"),
            (Method::Streamed, Problem::Matmul(matmul)) => {
                require(can_stream(matmul), "streamed weights are contiguous along the sum")
            }
            (Method::Groups, Problem::Matmul(_)) => require(false, "a product has no groups"),
            (Method::Channels | Method::Groups, Problem::Conv(conv)) => {
                require(conv.taps() <= MAX_PANEL_TAPS, "a panel holds at most 4,096 taps")
            }
            (Method::Pixels, Problem::Conv(conv)) => {
                require(conv.taps() <= MAX_TABLE_TAPS, "a table holds at most 2^18 taps")
            }
            (Method::Depthwise, Problem::Conv(conv)) => {
                require(is_depthwise_in_place(conv), "it is for channels-last depthwise layers")
            }
            (Method::Dots | Method::Depthwise, Problem::Matmul(_)) => {
                require(false, "it is for convolutions")
            }
            _ => Ok(()),
        }
    }
}

/// The configurations worth timing with vectors of `lanes`, best guess first.
pub fn candidates(problem: &Problem, lanes: usize) -> Vec<CpuConfig> {
    let mut configs = match problem {
        Problem::Conv(conv) => conv_candidates(conv, lanes),
        Problem::Matmul(matmul) => matmul_candidates(matmul, lanes),
        // It has one way to run, and reads nothing of the configuration.
        Problem::Pointwise(_) => {
            vec![CpuConfig::new(Method::Channels, 1, 1, 1)]
        }
    };
    configs.retain(|config| config.check(problem).is_ok());
    configs
}

fn can_stream(problem: &MatmulProblem) -> bool {
    [problem.weight].iter().chain(&problem.up_weight).all(|weight| weight.depth_stride == 1)
}

fn is_depthwise_in_place(problem: &ConvProblem) -> bool {
    // A NaN in the gradient of an output that reads only padding would go unseen.
    let always_reads = |axis: &Axis| {
        axis.padding <= axis.reach() && (axis.padding == 0 || axis.dilation <= axis.input)
    };
    (problem.pass != ConvPass::WeightGrad || problem.axes.iter().all(always_reads))
        && (problem.in_channels, problem.out_channels) == (1, 1)
        && (problem.input.strides[1], problem.output.strides[1]) == (1, 1)
        && problem.taps() <= MAX_TERMS
}

/// The time that `len` values take in whole vectors, over the time that they would take alone.
fn padding_cost(len: usize, lanes: usize) -> f64 {
    len.next_multiple_of(lanes) as f64 / len as f64
}

fn matmul_candidates(problem: &MatmulProblem, lanes: usize) -> Vec<CpuConfig> {
    use Method::*;
    let products = problem.products();
    let streamed = CpuConfig::new(Streamed, 8, 64, 4096);
    let by_columns = [(512, 256, 256), (1024, 512, 256), (256, 256, 128)]
        .map(|(rows, columns, depth)| CpuConfig::new(Channels, rows, columns / products, depth));
    let by_rows = [(256, 384, 1024), (256, 96, 512)]
        .map(|(rows, columns, depth)| CpuConfig::new(Pixels, rows, columns / products, depth));

    // Each factor is staged once for a block of the other, and costs more if it is transposed.
    let staging =
        |depth_stride, reuse: usize| if depth_stride == 1 { 4.0 / reuse as f64 } else { 0.0 };
    let columns_cost =
        padding_cost(problem.columns, lanes) + staging(problem.weight.depth_stride, problem.rows);
    let rows_cost = padding_cost(problem.rows, lanes)
        + staging(problem.input.depth_stride, problem.columns)
        + 8.0 / problem.depth as f64;

    let mut configs = if columns_cost <= rows_cost + 0.02 {
        [&by_columns[..], &by_rows].concat()
    } else {
        [&by_rows[..], &by_columns].concat()
    };
    match problem.rows {
        ..=8 if problem.depth >= 2 * lanes => configs.insert(0, streamed),
        ..=32 => configs.push(streamed),
        _ => {}
    }
    configs
}

fn conv_candidates(problem: &ConvProblem, lanes: usize) -> Vec<CpuConfig> {
    if problem.taps() > MAX_TABLE_TAPS {
        return vec![CpuConfig::new(Method::Dots, 1, 1, 1)];
    }
    let mut methods = vec![Method::Channels, Method::Pixels];
    if problem.groups > 1 && problem.in_channels.min(problem.out_channels) < lanes {
        methods.push(Method::Groups);
    }
    methods.sort_by(|&a, &b| conv_cost(problem, a, lanes).total_cmp(&conv_cost(problem, b, lanes)));
    if is_depthwise_in_place(problem) && problem.groups >= lanes {
        let place = if problem.taps() <= TAPS_TO_REPAY_STAGING { 0 } else { 1 };
        methods.insert(place, Method::Depthwise);
    }
    let configs = |method| {
        let blockings = conv_blockings(problem, method).iter();
        blockings.map(move |&(rows, columns, depth)| CpuConfig::new(method, rows, columns, depth))
    };
    methods.into_iter().flat_map(configs).collect()
}

/// The channels, in one group, of what a pass reads and of what it writes. A weight gradient
/// stages its tensors like a forward pass.
fn channels(problem: &ConvProblem) -> (usize, usize) {
    match problem.pass {
        ConvPass::InputGrad => (problem.out_channels, problem.in_channels),
        _ => (problem.in_channels, problem.out_channels),
    }
}

/// Rows, columns and depth.
fn conv_blockings(problem: &ConvProblem, method: Method) -> &'static [(usize, usize, usize)] {
    match (problem.pass, method) {
        // Whole pixels stream best, until their filters crowd them out of the cache.
        (_, Method::Depthwise) if problem.taps() <= 27 => &[(512, 1024, 32), (512, 128, 64)],
        (_, Method::Depthwise) => &[(512, 128, 64), (512, 1024, 32)],
        (ConvPass::WeightGrad, Method::Pixels) => &[(64, 16, 2048), (256, 16, 1024)],
        (ConvPass::WeightGrad, Method::Groups) => &[(576, 128, 1024), (576, 128, 256)],
        (ConvPass::WeightGrad, _) => &[(576, 256, 512), (576, 128, 256), (1152, 128, 128)],
        (_, Method::Pixels) if channels(problem).1 <= 32 => &[(2048, 32, 288), (512, 128, 128)],
        (_, Method::Pixels) => &[(512, 128, 128), (2048, 32, 288)],
        (_, Method::Groups) => &[(1024, 128, 640), (256, 128, 320)],
        _ => &[(512, 256, 576), (1024, 64, 576), (256, 128, 288)],
    }
}

/// A method's time, over that of the multiply-adds alone in full vectors.
fn conv_cost(problem: &ConvProblem, method: Method, lanes: usize) -> f64 {
    let (sources, results) = channels(problem);
    let is_channels_last = problem.input.strides[1] == 1 && problem.output.strides[1] == 1;
    // A tile with one or two vectors across waits for its loads.
    let loading = |across: usize| (2.0 / across as f64).max(1.0);
    // Each source and result is moved once, and transposed if it does not lie along the lanes.
    let moves = (1.0 / sources as f64 + 1.0 / results as f64) / problem.taps() as f64;
    let moving = |is_transposed: bool| moves * if is_transposed { 12.0 } else { 6.0 };
    match method {
        Method::Pixels => {
            let [_, height, width] = problem.axes.map(|axis| match problem.pass {
                ConvPass::InputGrad => axis.input.div_ceil(axis.stride),
                _ => axis.output(),
            });
            let halo = problem.axes[2].reach() / problem.axes[2].stride;
            let flat = ((height - 1) * (width + halo) + width).next_multiple_of(lanes);
            // Shifted vectors straddle cache lines, and a weight gradient also masks them.
            let unaligned = if problem.pass == ConvPass::WeightGrad { 2.0 } else { 1.15 };
            let arithmetic = flat as f64 / (height * width) as f64 * unaligned * loading(results);
            arithmetic
                + moving(is_channels_last)
                    * if is_channels_last { padding_cost(results, lanes) } else { 1.0 }
        }
        Method::Groups => {
            let is_transposed = !is_channels_last || sources.max(results) > 1;
            padding_cost(problem.groups, lanes) * (1.6 + moving(is_transposed) * 0.5)
        }
        _ => padding_cost(results, lanes) + moving(!is_channels_last),
    }
}
