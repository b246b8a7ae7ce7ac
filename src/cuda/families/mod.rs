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
mod ranking;
mod repack;
mod size_class;
mod stream;

use serde::{Deserialize, Serialize};

use self::hopper_matmul::Product;
use self::ranking::{MOST_TILES, cheapest, varied};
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
    /// Products by TMA and `wgmma`, and the convolutions that are products.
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
        Problem::Conv(conv) => {
            let typical = conv_candidates(&size_class::typical(conv, sizes), target);
            let suits = |best| program(problem, best, sizes, gpu).is_ok();
            if typical.first().is_some_and(suits) { typical } else { conv_candidates(conv, target) }
        }
        Problem::Matmul(matmul) => {
            let guess = matmul_candidates(&size_class::typical_product(matmul), target);
            guess.into_iter().take(1).chain(matmul_candidates(matmul, target)).collect()
        }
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
            hopper_matmul::program(&Product::of_matmul(matmul), tiles, target)
        }
        (Problem::Conv(conv), Config::HopperMatmul(tiles)) => {
            let product =
                Product::of_conv(conv).ok_or(Error::Inapplicable("the tensors make no product"))?;
            hopper_matmul::program(&product, tiles, target)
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
    let product = hopper_matmul::conv_candidates(conv, target).into_iter();
    let product = product.map(|(tiles, cycles)| (Config::HopperMatmul(tiles), cycles));
    let mut families = [flat::candidates(conv, target), product.collect()];
    let best = |family: &[(Config, f64)]| family.first().map_or(f64::INFINITY, |first| first.1);
    families.sort_by(|a, b| best(a).total_cmp(&best(b)));
    // The two Hopper families take turns, the more promising one first.
    let hopper =
        (0..MOST_TILES).flat_map(|i| families.iter().filter_map(move |family| family.get(i)));
    let hopper = hopper.map(|&(config, _)| config).take(MOST_TILES);
    if flat::is_best(conv) && !families[0].is_empty() {
        hopper.chain(direct.take(1)).chain(portable.take(1)).collect()
    } else if direct::is_best(conv) {
        direct.chain(hopper.take(4)).chain(portable.take(2)).collect()
    } else {
        portable.chain(direct.take(3)).chain(hopper.take(4)).collect()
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
        hopper.take(MOST_TILES - 2).chain(stream).chain(portable.take(2)).collect()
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
