//! Every family.

use serde::{Deserialize, Serialize};

use super::common::{self, Family, Offer, Target};
use super::{
    ampere_conv, ampere_matmul, ampere_weight_grad, direct, hopper_conv, hopper_matmul,
    hopper_patch_grad, hopper_thirds, hopper_weight_grad, pointwise, portable, stream, unfused,
};
use crate::Result;
use crate::backend::Sizes;
use crate::cuda::costs::Costs;
use crate::cuda::program::{Gpu, Program};
use crate::problem::Problem;

macro_rules! families {
    ($($name:ident($tiles:ty),)*) => {
        /// A family and its tiles. Files name the family in snake case.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(tag = "family", rename_all = "snake_case")]
        #[allow(missing_docs, reason = "each family's folder describes it")]
        pub enum Config {
            $($name($tiles),)*
        }

        impl Config {
            pub(super) fn cycles(&self, problem: &Problem, target: Target) -> Option<f64> {
                match self {
                    $(Self::$name(tiles) => tiles.cycles(problem, target),)*
                }
            }

            pub(super) fn steadied(self, problem: &Problem, target: Target) -> Self {
                match self {
                    $(Self::$name(tiles) => Self::$name(tiles.steadied(problem, target)),)*
                }
            }
        }

        /// Each family's, in the list's order, which settles ties.
        pub(super) fn offers(problem: &Problem, target: Target) -> Vec<Offer<Config>> {
            vec![$(<$tiles>::offer(problem, target).map(Config::$name)),*]
        }

        /// The launches that run a problem, or why the configuration cannot.
        pub fn program(
            problem: &Problem,
            config: &Config,
            sizes: Sizes,
            gpu: &Gpu,
        ) -> Result<Program> {
            let target = Target { gpu, sizes, costs: Costs::shipped(gpu) };
            match config {
                $(Config::$name(tiles) => unfused::complete(tiles, problem, target),)*
            }
        }

        /// The text of each file of `kernels/`, by the path that `#include` names it with.
        pub fn sources() -> impl Iterator<Item = (&'static str, &'static str)> {
            [common::SOURCES, $(<$tiles>::SOURCES),*].into_iter().flatten().copied()
        }
    };
}

families! {
    Portable(portable::PortableTiles),
    Stream(stream::StreamTiles),
    HopperConv(hopper_conv::ConvTiles),
    HopperWeightGrad(hopper_weight_grad::WeightGradTiles),
    HopperMatmul(hopper_matmul::MatmulTiles),
    HopperPatchGrad(hopper_patch_grad::PatchTiles),
    HopperThirds(hopper_thirds::ThirdsTiles),
    AmpereConv(ampere_conv::AmpereConvTiles),
    AmpereWeightGrad(ampere_weight_grad::AmpereWeightGradTiles),
    AmpereMatmul(ampere_matmul::AmpereMatmulTiles),
    Direct(direct::DirectTiles),
    Pointwise(pointwise::Untiled),
}
