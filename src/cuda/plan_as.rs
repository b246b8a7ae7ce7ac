//! `NAIAD_PLAN_AS`: plans as for another architecture. The code is still compiled for the real one.

use super::program::Gpu;
use crate::{Error, Result};

/// An A100, an RTX 3090, an RTX 4090 and an RTX 5080.
const CARDS: [Gpu; 4] = [
    Gpu { capability: 80, multiprocessors: 108, shared_bytes: 163 << 10 },
    Gpu { capability: 86, multiprocessors: 82, shared_bytes: 99 << 10 },
    Gpu { capability: 89, multiprocessors: 128, shared_bytes: 99 << 10 },
    Gpu { capability: 120, multiprocessors: 84, shared_bytes: 99 << 10 },
];

/// What the families are told of a GPU. It never has more than the real one.
pub fn planned(real: Gpu) -> Result<Gpu> {
    let setting = std::env::var("NAIAD_PLAN_AS").unwrap_or_default();
    if setting.trim().is_empty() {
        return Ok(real);
    }
    let card = CARDS.iter().find(|card| card.architecture().eq_ignore_ascii_case(setting.trim()));
    let card = card.ok_or_else(|| {
        let names = CARDS.map(|card| card.architecture()).join(", ");
        Error::Cuda(format!("NAIAD_PLAN_AS is {setting:?}, and not one of {names}"))
    })?;
    Ok(Gpu {
        capability: card.capability,
        multiprocessors: card.multiprocessors.min(real.multiprocessors),
        shared_bytes: card.shared_bytes.min(real.shared_bytes),
    })
}

/// The shared memory to ask of the `real` GPU for a block that needs `bytes`. A multiprocessor then
/// holds no more such blocks than the planned GPU's would.
pub fn claimed_bytes(bytes: usize, planned: Gpu, real: Gpu) -> usize {
    let room = |gpu: Gpu| gpu.shared_bytes + Gpu::RESERVED_BYTES;
    let blocks = |gpu| room(gpu) / (bytes + Gpu::RESERVED_BYTES);
    match blocks(planned) {
        // Threads and registers limit smaller blocks first.
        most @ 1..=4 if most < blocks(real) => room(real) / (most + 1),
        _ => bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Gpu = Gpu { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10 };

    #[test]
    fn a_multiprocessor_holds_as_many_blocks_as_the_planned_one() {
        let held = |gpu: Gpu, bytes| (gpu.shared_bytes + 1024) / (bytes + 1024);
        for card in CARDS {
            for bytes in (card.shared_bytes / 4..=card.shared_bytes).step_by(256) {
                let claimed = claimed_bytes(bytes, card, H100);
                assert!(claimed >= bytes);
                assert_eq!(held(H100, claimed), held(card, bytes), "{bytes} bytes as {card:?}");
                assert_eq!(claimed_bytes(bytes, H100, H100), bytes);
            }
        }
    }
}
