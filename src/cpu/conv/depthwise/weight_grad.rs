//! The weight gradient. A task takes a share of the tiles in a band of channels, and the shares'
//! sums are added in order.

use std::slice;

use super::bands::{Bands, tiling};
use super::classes::TapClasses;
use crate::Result;
use crate::cpu::blocks::{block, even_block};
use crate::cpu::call::CpuCall;
use crate::cpu::conv::geometry::{dot, split_strides};
use crate::cpu::conv::prologue::SourceSlot;
use crate::cpu::kernels::{DepthwiseSums, Dim, Elements, Float};
use crate::cpu::sums::{MAX_TERMS, SumSlots, add_parts};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{ConvProblem, Operand};

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    workers: Workers,
) -> Result<bool> {
    let (kernels, bands) = (call.kernels, Bands::new(problem, call));
    let (tiling, len) = (tiling(problem, call, &bands, workers), bands.filter_len);
    let strides = split_strides(problem.output.strides).1;
    let share = workers.share(tiling.count(), bands.count);
    let shares = tiling.count().div_ceil(share);
    // Every tap reads these pixels in turn, so they are few enough to stay in the cache.
    let round = call.config.depth.min(MAX_TERMS);

    let (mut own, mut shared) = (Layout::default(), Layout::default());
    let slots = SumSlots::reserve::<R>(&mut own, 1, len, share * tiling.size())?;
    let parts = shared.reserve_any::<R>(bands.count * shares * len)?;
    let input = SourceSlot::reserve(problem, &mut shared)?;
    let team = workers.allocate(bands.count * shares, own, shared)?;
    let shared = team.shared;
    let part = |task| shared.get::<R>(parts).wrapping_add(task * len);
    // SAFETY: the caller vouches for the call, and the slot is part of `shared`.
    let input = unsafe { input.fill(problem, call, shared, workers) }?;

    // SAFETY: a class keeps to the input and the filter, and each task has its own part.
    team.run(&|scratch, tasks| unsafe {
        let mut sums = slots.blocks::<R>(scratch).remove(0);
        let mut classes = TapClasses::new(problem, bands.tap_pitches);
        for task in tasks {
            let channels = bands.channels(task / shares);
            for tile in block(tiling.count(), share, task % shares).map(|it| tiling.tile(it)) {
                let first = dot(tile.origin, strides) + channels.start;
                classes.for_each(tile, strides, |mut class| {
                    let (pixels, taps) = class.pixels_and_taps();
                    for pixels in pixels.chunks(even_block(pixels.len(), round)) {
                        let (results, adds) = sums.next_round();
                        if !adds {
                            results.write_bytes(0, len);
                        }
                        kernels.depthwise(&DepthwiseSums {
                            left: input.at(channels.start),
                            right: call.at(Operand::Output, first),
                            rows: taps,
                            terms: pixels,
                            channels: channels.len(),
                            addend: None,
                            results: Elements::of(results),
                        });
                    }
                });
            }
            sums.finish().copy_to_nonoverlapping(part(task), len);
        }
    });

    for band in 0..bands.count {
        let (totals, (first, dims)) = (part(band * shares), bands.weight_dims(problem, band));
        let dims = dims.map(|dim| Dim { from: dim.to, to: dim.from, ..dim });
        // SAFETY: every part has been written, and the band lies within the weight.
        unsafe {
            add_parts(totals, len, shares, len);
            if !kernels.are_finite(slice::from_raw_parts(totals, len)) {
                return Ok(false);
            }
            kernels.store(totals, call.at(Operand::Weight, first), &dims);
        }
    }
    Ok(true)
}
