//! The choices that the tuner may make, and a first guess at each.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;
use crate::problem::{ConvPass, ConvProblem, MatmulProblem, Problem};

/// What the lanes of a vector hold. A product's rows count as pixels, and its columns as channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Channels of the result, from packed panels. For wide layers.
    Channels,
    /// Neighbouring pixels, read directly from the image. For few channels.
    Pixels,
    /// Terms of the sum, from weights that are read in place. For products with few rows.
    Streamed,
}

impl Method {
    /// Every method.
    pub const ALL: [Self; 3] = [Self::Channels, Self::Pixels, Self::Streamed];
}

/// A method and its blocking. The sizes are upper bounds, which shrink to cut a problem evenly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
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

impl Config {
    const fn new(method: Method, rows: usize, columns: usize, depth: usize) -> Self {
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
            (Method::Streamed, Problem::Conv(_)) => require(false, "only products are streamed"),
            (Method::Streamed, Problem::Matmul(matmul)) => {
                require(can_stream(matmul), "streamed weights are contiguous along the sum")
            }
            (Method::Channels, Problem::Conv(conv)) => {
                require(conv.taps() <= MAX_PANEL_TAPS, "a panel holds at most 4,096 taps")
            }
            _ => Ok(()),
        }
    }
}

/// The configurations worth timing with vectors of `lanes`, best guess first.
pub fn candidates(problem: &Problem, lanes: usize) -> Vec<Config> {
    let mut configs = match problem {
        Problem::Conv(conv) => conv_candidates(conv, lanes),
        Problem::Matmul(matmul) => matmul_candidates(matmul, lanes),
        // It has one way to run, and reads nothing of the configuration.
        Problem::EpilogueGrad(_) => vec![Config::new(Method::Channels, 1, 1, 1)],
    };
    configs.retain(|config| config.check(problem).is_ok());
    configs
}

fn can_stream(problem: &MatmulProblem) -> bool {
    [problem.weight].iter().chain(&problem.up_weight).all(|weight| weight.depth_stride == 1)
}

/// The time that `len` values take in whole vectors, over the time that they would take alone.
fn padding_cost(len: usize, lanes: usize) -> f64 {
    len.next_multiple_of(lanes) as f64 / len as f64
}

fn matmul_candidates(problem: &MatmulProblem, lanes: usize) -> Vec<Config> {
    use Method::*;
    let products = problem.products();
    let streamed = Config::new(Streamed, 8, 64, 4096);
    let by_columns = [(512, 256, 256), (1024, 512, 256), (256, 256, 128)]
        .map(|(rows, columns, depth)| Config::new(Channels, rows, columns / products, depth));
    let by_rows = [(256, 96, 512), (256, 384, 256)]
        .map(|(rows, columns, depth)| Config::new(Pixels, rows, columns / products, depth));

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

fn conv_candidates(problem: &ConvProblem, lanes: usize) -> Vec<Config> {
    use Method::*;
    let (by_channels, by_pixels) = if problem.pass == ConvPass::WeightGrad {
        ([(576, 128, 256), (1152, 128, 128), (288, 256, 512)], [(64, 16, 2048), (256, 16, 1024)])
    } else {
        ([(512, 128, 288), (256, 256, 144), (1024, 64, 576)], [(512, 128, 128), (2048, 32, 288)])
    };
    let with = |method| move |(rows, columns, depth)| Config::new(method, rows, columns, depth);
    let (by_channels, mut by_pixels) =
        (by_channels.map(with(Channels)), by_pixels.map(with(Pixels)));

    let (channels, extents) = match problem.pass {
        ConvPass::InputGrad => {
            (problem.in_channels, problem.axes.map(|axis| axis.input.div_ceil(axis.stride)))
        }
        _ => (problem.out_channels, problem.axes.map(|axis| axis.output())),
    };
    if problem.pass != ConvPass::WeightGrad && channels <= 32 {
        by_pixels.reverse();
    }
    let [_, height, width] = extents;
    let halo = problem.axes[2].reach() / problem.axes[2].stride;
    let flat = ((height - 1) * (width + halo) + width).next_multiple_of(lanes);
    // With one or two channels, loads outnumber multiplications.
    let pixels_cost = flat as f64 / (height * width) as f64 * (1.1f64).max(2.0 / channels as f64);
    if padding_cost(channels, lanes) <= pixels_cost {
        [&by_channels[..], &by_pixels].concat()
    } else {
        [&by_pixels[..], &by_channels].concat()
    }
}
