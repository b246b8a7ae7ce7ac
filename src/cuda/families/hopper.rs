//! The host's side of `hopper/pipeline.cuh` and `ptx/wgmma.cuh`, and the rates that cost models use.

use super::{Target, uses_tensor_cores};
use crate::Result;
use crate::cuda::program::LaunchBuilder;
use crate::error::require;
use crate::problem::{DType, Numerics};

pub const WARPGROUP: usize = 128;
pub const BARRIER_BYTES: usize = 512;
pub const MOST_STAGES: usize = 24;

/// What one multiprocessor can draw from L2 in a cycle, while the others do too.
pub const L2_BYTES_PER_CYCLE: f64 = 40.0;
/// What the whole GPU can draw from its memory in a cycle.
pub const MEMORY_BYTES_PER_CYCLE: f64 = 1700.0;

pub fn applies(numerics: Numerics, target: Target) -> bool {
    target.gpu.is_hopper() && uses_tensor_cores(numerics)
}

pub fn check(numerics: Numerics, target: Target) -> Result<()> {
    require(applies(numerics, target), "wgmma needs sm_90 and a tensor-core type")
}

/// The cycles of one instruction of `width` columns with both factors in shared memory, which
/// delivers 128 bytes a cycle.
pub fn wgmma_cycles(width: usize) -> f64 {
    (width as f64 / 2.0).max(16.0 + width as f64 / 4.0)
}

/// Spells out the kernel's one `wgmma` shape, 64 by `width`.
pub fn define_wgmma(launch: &mut LaunchBuilder, numerics: Numerics, width: usize) {
    let (depth, factor) = match numerics.dtype {
        DType::Float16 => (16, "f16"),
        DType::Bfloat16 => (16, "bf16"),
        _ => (8, "tf32"),
    };
    let sums = width / 2;
    let list = |item: fn(usize) -> String| (0..sums).map(item).collect::<Vec<_>>().join(", ");
    launch
        .define("WGMMA_SHAPE", format_args!("\"m64n{width}k{depth}.f32.{factor}.{factor}\""))
        .define("WGMMA_SUMS", format_args!("\"{}\"", list(|i| format!("%{i}"))))
        .define("WGMMA_BIND_SUMS(sums)", list(|i| format!("\"+f\"(sums[{i}])")));
    for input in 0..5 {
        launch.define(&format!("WGMMA_INPUT_{input}"), format_args!("\"%{}\"", sums + input));
    }
}
