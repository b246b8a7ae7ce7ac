//! The host's side of `common/hopper/pipeline.cuh` and `ptx/wgmma.cuh`.

use super::fusion::Epilogue;
use super::target::{Target, WARPGROUP, uses_tensor_cores};
use crate::Result;
use crate::cuda::program::LaunchBuilder;
use crate::error::require;
use crate::problem::{DType, Numerics};

pub const BARRIER_BYTES: usize = 512;
pub const MOST_STAGES: usize = 24;
pub const L2_BYTES: usize = 50 << 20;
/// Of one swizzled line.
pub const LINE_BYTES: usize = 128;

/// The elements of one swizzled line.
pub fn line_elements(numerics: Numerics) -> usize {
    LINE_BYTES / numerics.dtype.bytes()
}

/// Whether L2 should drop the result first: it does not fit, and is most of the call's traffic.
pub fn streams_result(epilogue: &Epilogue) -> bool {
    epilogue.result_bytes() > L2_BYTES.max(epilogue.tensor_bytes * 2 / 3)
}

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

/// How a block's registers are divided between its warpgroups.
#[derive(Debug, Clone, Copy)]
pub struct Registers {
    pub threads: usize,
    consumer: usize,
    producer: usize,
}

impl Registers {
    /// For consumers that each hold `held` registers and run instructions of `width` columns, and
    /// producers that each have `gathered` registers of loads in flight.
    pub fn divide(
        consumers: usize,
        teams: usize,
        width: usize,
        held: usize,
        gathered: usize,
    ) -> Result<Self> {
        let producers = teams.max(1);
        let warpgroups = consumers + producers;
        let at_entry = 512 / warpgroups / 8 * 8;
        let total = at_entry * warpgroups;
        let needed = (gathered + if teams == 0 { 32 } else { 36 }).next_multiple_of(8);
        let consumer = held.next_multiple_of(8);
        let spare = total.checked_sub(consumers * consumer + producers * needed);
        // ptxas checks each instruction, with a factor in registers, against those at entry.
        let fits = warpgroups <= 5 && width / 2 + 30 <= at_entry && consumer.max(needed) <= 240;
        require(fits && spare.is_some(), "the tile needs too many registers")?;
        let consumer = (consumer + spare.unwrap_or(0) / 2 / consumers / 8 * 8).min(240);
        let producer = ((total - consumers * consumer) / producers / 8 * 8).min(240);
        Ok(Self { threads: warpgroups * WARPGROUP, consumer, producer })
    }

    pub fn describe(&self, launch: &mut LaunchBuilder) {
        launch
            .constant("CONSUMER_REGISTERS", self.consumer)
            .constant("PRODUCER_REGISTERS", self.producer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// ptxas asks for 98 registers at 136 columns, and five warpgroups start with 96.
    #[test]
    fn an_instruction_must_fit_the_registers_at_entry() {
        let fits = |teams, width| Registers::divide(2, teams, width, width / 2 + 40, 0).is_ok();
        assert_eq!([128, 136].map(|width| fits(3, width)), [true, false]);
        assert_eq!([192, 200].map(|width| fits(2, width)), [true, false]);
    }
}
