//! What the families share.

pub mod ampere;
pub mod conv_tensor;
mod cost;
pub mod factor;
mod family;
pub mod flat;
pub mod fusion;
pub mod hopper;
pub mod implicit_gemm;
pub mod lined;
pub mod packing;
mod patches;
mod ranking;
pub mod roll_call;
pub mod size_class;
pub mod split_k;
mod target;

pub use self::cost::slowest;
pub(crate) use self::family::embed;
pub use self::family::{Claim, Family, Offer, Sources};
pub use self::ranking::{cheapest, varied};
pub use self::target::{
    Target, UNIT_BYTES, WARPGROUP, common_power_of_two, unit_elements, uses_tensor_cores,
};

pub const SOURCES: Sources = embed![
    "common/ampere/feed.cuh",
    "common/ampere/fragments.cuh",
    "common/ampere/swizzle.cuh",
    "common/flat/filter_rows.cuh",
    "common/flat/filter_tile.cuh",
    "common/flat/finish_weight_grad.cu",
    "common/flat/gather.cuh",
    "common/flat/pack_pixels.cu",
    "common/flat/pack_weights.cu",
    "common/flat/plane_store.cuh",
    "common/flat/scatter.cuh",
    "common/flat/tile_store.cuh",
    "common/flat/view.cuh",
    "common/fusion/block_sums.cuh",
    "common/fusion/epilogue.cuh",
    "common/fusion/finish_sums.cu",
    "common/fusion/functions.cuh",
    "common/fusion/steps.cuh",
    "common/fusion/warp_channels.cuh",
    "common/hopper/marks.cuh",
    "common/hopper/pipeline.cuh",
    "common/hopper/share.cuh",
    "common/implicit_gemm/conv.cuh",
    "common/implicit_gemm/gemm.cuh",
    "common/implicit_gemm/matmul.cuh",
    "common/lined/finish_filters.cu",
    "common/lined/phases.cuh",
    "common/lined/windows.cuh",
    "common/packing/repack.cu",
    "common/split_k/add_parts.cuh",
    "common/split_k/finish.cu",
    "common/types.cuh",
    "common/values.cuh",
    "ptx/barrier.cuh",
    "ptx/convert.cuh",
    "ptx/grid.cuh",
    "ptx/math.cuh",
    "ptx/memory.cuh",
    "ptx/mma.cuh",
    "ptx/tma.cuh",
    "ptx/wgmma.cuh",
];
