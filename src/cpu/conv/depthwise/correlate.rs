//! The forward pass and the data gradient. A task takes a tile of results in a band of channels.

use std::slice;

use super::bands::{Bands, tiling};
use super::classes::TapClasses;
use crate::Result;
use crate::cpu::call::CpuCall;
use crate::cpu::conv::geometry::{dense, dot, split_strides};
use crate::cpu::conv::prologue::SourceSlot;
use crate::cpu::fusion::{Patch, RegisterSlots};
use crate::cpu::kernels::{DepthwiseSums, Dim, Elements, Float, SlidingSums};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{ConvPass, ConvProblem, Operand};

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    workers: Workers,
) -> Result<bool> {
    let (kernels, bands) = (call.kernels, Bands::new(problem, call));
    let tiling = tiling(problem, call, &bands, workers);
    let strides = split_strides(problem.layout(problem.result()).1.strides).1;
    // With only a bias to add, sums go from the registers to the result.
    let is_direct = call.stages.adds_only_biases;
    let block_len = if is_direct { 0 } else { tiling.size() * bands.pitch };

    let (mut own, mut shared) = (Layout::default(), Layout::default());
    let block = own.reserve::<R>(block_len)?;
    let registers =
        RegisterSlots::reserve::<R>(&mut own, &call.stages.epilogue, [block_len, bands.pitch])?;
    let weights = shared.reserve_any::<R>(bands.count * bands.filter_len)?;
    let biases = shared.reserve_any::<R>(bands.count * bands.pitch)?;
    let source = SourceSlot::reserve(problem, &mut shared)?;
    let team = workers.allocate(tiling.count() * bands.count, own, shared)?;
    let shared = team.shared;
    let band_weights = |band| shared.get::<R>(weights).wrapping_add(band * bands.filter_len);
    // SAFETY: the caller vouches for the call, and the slots are parts of the shared scratch.
    let source = unsafe {
        for band in 0..bands.count {
            let (first, dims) = bands.weight_dims(problem, band);
            band_weights(band).write_bytes(0, bands.filter_len);
            kernels.load(call.at(Operand::Weight, first), band_weights(band), &dims);
            let packed = slice::from_raw_parts(band_weights(band), bands.filter_len);
            if problem.pass == ConvPass::Forward && !kernels.are_finite(packed) {
                return Ok(false);
            }
        }
        shared.get::<R>(biases).write_bytes(0, bands.count * bands.pitch);
        if is_direct && problem.has_bias {
            let dims = [Dim::run(problem.groups)];
            kernels.load(call.at(Operand::Bias, 0), shared.get(biases), &dims);
        }
        source.fill(problem, call, shared, workers)?
    };

    // SAFETY: a class keeps to the source and the filter, and no two tasks share a result.
    team.run(&|scratch, tasks| unsafe {
        let (block, mut epilogue) = (scratch.get::<R>(block), call.epilogue(registers, scratch));
        let mut classes = TapClasses::new(problem, bands.tap_pitches);
        for task in tasks {
            let (tile, band) = (tiling.tile(task / bands.count), task % bands.count);
            let channels = bands.channels(band);
            let first = dot(tile.origin, strides) + channels.start;
            let (results, pitches) = match is_direct {
                true => (call.at(problem.result(), first), strides),
                false => (Elements::of(block), dense(tile.shape, bands.pitch)),
            };
            if channels.len() < bands.pitch {
                block.write_bytes(0, block_len);
            }
            let (source, filters) = (source.at(channels.start), band_weights(band));
            let biases = shared.get::<R>(biases).add(channels.start);
            classes.for_each(tile, pitches, |mut class| {
                if let Some(strips) = class.strips() {
                    let channels = channels.len();
                    kernels.sliding(&SlidingSums {
                        source,
                        filters,
                        biases,
                        results,
                        strips,
                        channels,
                    });
                } else {
                    let (pixels, taps) = class.pixels_and_taps();
                    kernels.depthwise(&DepthwiseSums {
                        left: source,
                        right: Elements::of(filters),
                        rows: pixels,
                        terms: taps,
                        channels: channels.len(),
                        addend: Some(biases),
                        results,
                    });
                }
            });
            if !is_direct {
                let across = [Dim::run(channels.len()), Dim::UNIT];
                let patch = Patch {
                    rows: tile.shape.iter().product(),
                    pitch: bands.pitch,
                    first,
                    dims: &Dim::of_box(tile.shape, pitches, strides, across),
                    channels_are_rows: false,
                    first_channel: channels.start,
                    channels: across,
                    first_in_images: 0,
                };
                epilogue.run(&patch, &[block], &[]);
            }
        }
    });
    Ok(true)
}
