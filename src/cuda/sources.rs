//! The text of `kernels/`, embedded in the library.

macro_rules! embed {
    ($($path:literal,)*) => {
        [$(($path, include_str!(concat!("../../kernels/", $path)))),*]
    };
}

/// Each file's text, by the path that `#include` names it with.
pub const FILES: &[(&str, &str)] = &embed![
    "common/activation.cuh",
    "common/conv_product.cuh",
    "common/epilogue.cuh",
    "common/matmul_product.cuh",
    "common/product.cuh",
    "common/split_sums.cuh",
    "common/types.cuh",
    "common/values.cuh",
    "hopper/conv.cu",
    "hopper/filter_rows.cuh",
    "hopper/finish_filters.cu",
    "hopper/finish_weight_grad.cu",
    "hopper/flat.cuh",
    "hopper/gather.cuh",
    "hopper/matmul.cu",
    "hopper/matmul_load.cuh",
    "hopper/matmul_phases.cuh",
    "hopper/matmul_store.cuh",
    "hopper/matmul_swapped.cuh",
    "hopper/pack_pixels.cu",
    "hopper/pack_thirds.cu",
    "hopper/pack_weights.cu",
    "hopper/pipeline.cuh",
    "hopper/scatter.cuh",
    "hopper/thirds.cu",
    "hopper/thirds.cuh",
    "hopper/weight_grad.cu",
    "portable/conv.cu",
    "portable/direct_conv.cu",
    "portable/direct_patch.cuh",
    "portable/direct_tile.cuh",
    "portable/direct_weight_grad.cu",
    "portable/epilogue_grad.cu",
    "portable/finish_bias_grads.cu",
    "portable/finish_splits.cu",
    "portable/matmul.cu",
    "portable/repack.cu",
    "portable/stream.cu",
    "portable/tile_loader.cuh",
    "portable/tiled_product.cuh",
    "portable/warp_product.cuh",
    "ptx/barrier.cuh",
    "ptx/convert.cuh",
    "ptx/grid.cuh",
    "ptx/memory.cuh",
    "ptx/mma.cuh",
    "ptx/tma.cuh",
    "ptx/wgmma.cuh",
];
