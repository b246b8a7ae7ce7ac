//! What a block may take of a multiprocessor that it shares with others like it.

use crate::Result;
use crate::cuda::families::common::target::{Target, uses_tensor_cores};
use crate::cuda::program::Gpu;
use crate::error::require;
use crate::problem::Numerics;

pub fn check(numerics: Numerics, target: Target) -> Result<()> {
    require(uses_tensor_cores(numerics), "mma.sync needs a tensor-core type")?;
    require(!target.gpu.is_hopper(), "sm_90 has families of its own")
}

/// A warp's share of a tile, in slabs of 16 rows and strips of 8 columns.
#[derive(Debug, Clone, Copy)]
pub struct WarpTile {
    pub slabs: usize,
    pub strips: usize,
}

impl WarpTile {
    /// The instructions for two units of depth.
    pub fn products(self) -> usize {
        self.slabs * self.strips
    }

    /// The `ldmatrix` that feed them, each to four registers.
    pub fn loads(self) -> usize {
        self.slabs + self.strips.div_ceil(2)
    }
}

/// `blocks` blocks of `warps` warps on each multiprocessor.
#[derive(Debug, Clone, Copy)]
pub struct Occupancy {
    pub warps: usize,
    pub blocks: usize,
}

impl Occupancy {
    pub fn threads(self) -> usize {
        32 * self.warps
    }

    /// Registers are divided between the four schedulers first. sm_86 holds 48 warps at most.
    pub fn check_registers(self, needed: usize) -> Result<()> {
        let warps = (self.warps * self.blocks).div_ceil(4);
        let fits = warps <= 12 && needed <= (512 / warps / 8 * 8).min(255);
        require(fits, "the tile needs too many registers")
    }

    pub fn shared_bytes(self, target: Target) -> usize {
        ((target.gpu.shared_bytes + Gpu::RESERVED_BYTES) / self.blocks)
            .saturating_sub(Gpu::RESERVED_BYTES)
    }
}
