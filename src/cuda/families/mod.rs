//! The kernel families: which configurations suit a problem, and the program that each one makes.

mod direct;
mod direct_search;
mod direct_tile;
mod epilogue;
mod epilogue_grad;
mod flat;
mod hopper;
mod hopper_matmul;
mod portable;
mod portable_conv;
mod portable_matmul;
mod repack;
mod size_class;
mod stream;

use serde::{Deserialize, Serialize};

use super::program::{Gpu, LaunchBuilder, Program};
use crate::backend::Sizes;
use crate::problem::{ConvProblem, DType, MatmulProblem, Numerics, Problem};
use crate::{Error, Result};

/// A family and its tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "snake_case")]
pub enum Config {
    /// Runs every problem on every GPU.
    Portable(portable::Tiles),
    /// Convolutions with few channels in a group, on CUDA cores.
    Direct(direct::Tiles),
    /// Products with few rows, which read the weights once.
    Stream(stream::Tiles),
    /// Products by TMA and `wgmma`.
    HopperMatmul(hopper_matmul::Tiles),
    /// A convolution's forward pass or data gradient, by `wgmma` over flat pixels.
    HopperConv(flat::conv::Tiles),
    /// A convolution's weight gradient, the same way.
    HopperWeightGrad(flat::weight_grad::Tiles),
    /// The backward pass through a bias, an activation and a gate.
    EpilogueGrad,
}

/// The configurations worth timing, best guess first. Never empty.
pub fn candidates(problem: &Problem, sizes: Sizes, gpu: &Gpu) -> Vec<Config> {
    let target = Target { gpu, sizes };
    let proposed = match problem {
        Problem::Conv(conv) if sizes == Sizes::Varying => {
            let typical = conv_candidates(&size_class::typical(conv), target);
            let suits = |best| program(problem, best, sizes, gpu).is_ok();
            if typical.first().is_some_and(suits) { typical } else { conv_candidates(conv, target) }
        }
        Problem::Conv(conv) => conv_candidates(conv, target),
        Problem::Matmul(matmul) => matmul_candidates(matmul, target),
        Problem::EpilogueGrad(_) => vec![Config::EpilogueGrad],
    };
    let mut configs = Vec::new();
    for config in proposed {
        if !configs.contains(&config) && program(problem, &config, sizes, gpu).is_ok() {
            configs.push(config);
        }
    }
    configs
}

/// The launches that run a problem, or why the configuration cannot.
pub fn program(problem: &Problem, config: &Config, sizes: Sizes, gpu: &Gpu) -> Result<Program> {
    let target = Target { gpu, sizes };
    match (problem, config) {
        (Problem::Conv(conv), Config::Portable(tiles)) => {
            portable_conv::program(conv, tiles, target)
        }
        (Problem::Conv(conv), Config::Direct(tiles)) => direct::program(conv, tiles, target),
        (Problem::Matmul(matmul), Config::Portable(tiles)) => {
            portable_matmul::program(matmul, tiles, target)
        }
        (Problem::Matmul(matmul), Config::Stream(tiles)) => stream::program(matmul, tiles, target),
        (Problem::Matmul(matmul), Config::HopperMatmul(tiles)) => {
            hopper_matmul::program(matmul, tiles, target)
        }
        (Problem::Conv(conv), Config::HopperConv(tiles)) => {
            flat::conv::program(conv, tiles, target)
        }
        (Problem::Conv(conv), Config::HopperWeightGrad(tiles)) => {
            flat::weight_grad::program(conv, tiles, target)
        }
        (Problem::EpilogueGrad(epilogue), Config::EpilogueGrad) => {
            Ok(epilogue_grad::program(epilogue, target))
        }
        _ => Err(Error::Inapplicable("the family is for another operator")),
    }
}

fn conv_candidates(conv: &ConvProblem, target: Target) -> Vec<Config> {
    let direct = direct::candidates(conv, target).into_iter().map(Config::Direct);
    let portable = portable_conv::candidates(conv, target).into_iter().map(Config::Portable);
    let hopper = flat::candidates(conv, target);
    if direct::is_best(conv) {
        direct.chain(hopper.into_iter().take(4)).chain(portable.take(2)).collect()
    } else if flat::is_best(conv) && !hopper.is_empty() {
        hopper.into_iter().chain(direct.take(1)).chain(portable.take(1)).collect()
    } else {
        portable.chain(direct.take(3)).chain(hopper.into_iter().take(4)).collect()
    }
}

fn matmul_candidates(matmul: &MatmulProblem, target: Target) -> Vec<Config> {
    let stream = stream::candidates(matmul, target).into_iter().map(Config::Stream);
    let hopper = hopper_matmul::candidates(matmul, target).into_iter().map(Config::HopperMatmul);
    let portable = portable_matmul::candidates(matmul, target).into_iter().map(Config::Portable);
    let on_hopper = hopper_matmul::is_best(matmul, target);
    if stream::is_best(matmul) {
        stream.chain(hopper.take(4)).chain(portable.take(2)).collect()
    } else if on_hopper {
        hopper.chain(stream).chain(portable.take(1)).collect()
    } else {
        portable.chain(stream).chain(hopper.take(4)).collect()
    }
}

/// What a program is made for.
#[derive(Debug, Clone, Copy)]
struct Target<'a> {
    gpu: &'a Gpu,
    sizes: Sizes,
}

impl Target<'_> {
    /// Starts a launch whose kernel knows its `Element` and `Factor` types.
    fn launch(
        self,
        name: &str,
        file: &'static str,
        numerics: Numerics,
        largest_index: usize,
    ) -> LaunchBuilder {
        let element = match numerics.dtype {
            DType::Float16 => "f16",
            DType::Bfloat16 => "bf16",
            DType::Float32 => "float",
            DType::Float64 => "double",
        };
        let mut launch = LaunchBuilder::new(name, file, self.sizes, largest_index);
        launch
            .alias("Element", element)
            .alias("Factor", if numerics.tf32 { "tf32" } else { element });
        launch
    }
}

/// The bytes of the widest access, and of one row of a tensor core's matrices.
const UNIT_BYTES: usize = 16;

fn unit_elements(numerics: Numerics) -> usize {
    UNIT_BYTES / numerics.dtype.bytes()
}

fn uses_tensor_cores(numerics: Numerics) -> bool {
    numerics.tf32 || numerics.dtype.bytes() == 2
}

/// The largest power of two, up to `limit`, that divides every one of `values`.
fn common_power_of_two(limit: usize, values: impl IntoIterator<Item = usize>) -> usize {
    1 << values.into_iter().fold(limit, |bits, value| bits | value).trailing_zeros()
}

/// The `count` items of least cost, cheapest first.
fn cheapest<T>(count: usize, costed: impl IntoIterator<Item = (T, f64)>) -> Vec<T> {
    let mut costed: Vec<_> = costed.into_iter().collect();
    costed.sort_by(|a, b| a.1.total_cmp(&b.1));
    costed.into_iter().take(count).map(|(item, _)| item).collect()
}

/// The cheapest item, and then those that are cheap and unlike the ones before. A model's errors
/// are shared by similar tiles, so timing only its favourites would miss the fastest.
fn varied<T: Copy>(mut costed: Vec<(T, f64)>, likeness: impl Fn(&T, &T) -> f64) -> Vec<T> {
    costed.sort_by(|a, b| a.1.total_cmp(&b.1));
    costed.truncate(2000);
    let mut crowding = vec![0.0; costed.len()];
    let mut chosen = Vec::new();
    while chosen.len() < MOST_TILES.min(costed.len()) {
        let score = |i: usize| costed[i].1 * (1.0 + 0.3 * crowding[i]);
        let best = (0..costed.len()).min_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap_or(0);
        chosen.push(costed[best].0);
        for (crowding, (item, _)) in crowding.iter_mut().zip(&costed) {
            *crowding += likeness(item, &costed[best].0).powi(4);
        }
        crowding[best] = f64::INFINITY;
    }
    chosen
}

/// With one more from another family, a shape's candidates compile in one round on 16 cores.
const MOST_TILES: usize = 14;
