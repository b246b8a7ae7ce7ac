//! The backward pass through a bias, an activation and a gate: one pass over memory.
//!
//! A task takes some whole channels of some rows, a block at a time. The cut does not depend on the
//! number of threads, so the sums are always the same.

use std::ops::Range;
use std::slice;

use super::call::Call;
use super::kernels::{Aligned, Derivative, Dim, Float, MAX_WIDTH};
use super::workers::{Layout, Workers};
use crate::Result;
use crate::backend::Host;
use crate::problem::EpilogueGradProblem;

/// The rows of a block, and so the most terms that are added before the sum moves to float64.
const MAX_HEIGHT: usize = 256;
/// Rows are cut only while there are fewer tasks than this, since each cut adds partial sums.
const ENOUGH_TASKS: usize = 256;
const FEWEST_ELEMENTS_IN_A_TASK: usize = 1 << 15;
/// The multiply-adds that take as long as one element.
const WORK_FOR_AN_ELEMENT: f64 = 4.0;

/// # Safety
/// As for [`Backend::run`](crate::backend::Backend::run).
pub unsafe fn run<R: Float>(
    problem: &EpilogueGradProblem,
    call: &Call<R>,
    host: &dyn Host,
) -> Result<()> {
    let &EpilogueGradProblem { rows, channels, pixels, .. } = problem;
    let tile_channels = (MAX_WIDTH / pixels).clamp(1, channels);
    let tiles = channels.div_ceil(tile_channels);
    let fewest_rows = FEWEST_ELEMENTS_IN_A_TASK.div_ceil(tile_channels * pixels);
    let part_rows = rows.div_ceil(ENOUGH_TASKS.div_ceil(tiles)).max(fewest_rows);
    let parts = rows.div_ceil(part_rows);

    let mut shared = Layout::default();
    let partials =
        [shared.reserve::<f64>(parts * channels)?, shared.reserve::<f64>(parts * channels)?];
    let workers = Workers::new(host, WORK_FOR_AN_ELEMENT * problem.elements() as f64);
    let team = workers.allocate(parts * tiles, Layout::default(), shared)?;
    let scratch = team.shared;
    team.run(&|_, tasks| {
        let mut sums = [Aligned([R::ZERO; MAX_WIDTH]); 2];
        for task in tasks {
            let (part, tile) = (task / tiles, task % tiles);
            let own_rows = part * part_rows..rows.min((part + 1) * part_rows);
            let own = tile * tile_channels..channels.min((tile + 1) * tile_channels);
            let totals = partials.map(|slot| {
                // SAFETY: the slot has a place for each part and channel, and these are this task's.
                unsafe {
                    let first = scratch.get::<f64>(slot).add(part * channels + own.start);
                    first.write_bytes(0, own.len());
                    slice::from_raw_parts_mut(first, own.len())
                }
            });
            // SAFETY: the caller vouches for the tensors, of which tasks take disjoint parts.
            unsafe { walk(problem, call, [own_rows, own], &mut sums, totals) };
        }
    });

    for product in (0..2).filter(|&product| problem.writes_sums[product]) {
        // SAFETY: the tasks have ended, and between them wrote every partial sum.
        let partials = unsafe {
            slice::from_raw_parts(scratch.get::<f64>(partials[product]), parts * channels)
        };
        let mut totals = [R::ZERO; MAX_WIDTH];
        for first in (0..channels).step_by(MAX_WIDTH) {
            let len = MAX_WIDTH.min(channels - first);
            for (channel, total) in (first..).zip(&mut totals[..len]) {
                *total = R::from_f64(partials[channel..].iter().step_by(channels).sum());
            }
            let to = call.at(EpilogueGradProblem::SUMS[product], first);
            // SAFETY: the sum has one element for each channel.
            unsafe { call.kernels.store(totals.as_ptr(), to, &[Dim { len, from: 1, to: 1 }]) };
        }
    }
    Ok(())
}

/// Takes these rows of these channels, and adds each channel's sums to `totals`.
///
/// # Safety
/// As for [`run`], and no other thread may take the same elements.
unsafe fn walk<R: Float>(
    problem: &EpilogueGradProblem,
    call: &Call<R>,
    [rows, channels]: [Range<usize>; 2],
    sums: &mut [Aligned<R, MAX_WIDTH>; 2],
    totals: [&mut [f64]; 2],
) {
    let (pixels, operands) = (problem.pixels, call.operands);
    // More than a block of columns is always a single channel.
    let columns = channels.start * pixels..channels.end * pixels;
    for column in columns.clone().step_by(MAX_WIDTH) {
        for row in rows.clone().step_by(MAX_HEIGHT) {
            let offset = row * problem.channels * pixels + column;
            let (height, width) =
                (MAX_HEIGHT.min(rows.end - row), MAX_WIDTH.min(columns.end - column));
            let block = Derivative { problem, operands, offset, height, width, sums };
            // SAFETY: the block lies within the caller's elements.
            unsafe { call.kernels.differentiate(block) };
            for product in (0..2).filter(|&product| problem.writes_sums[product]) {
                let sums = &mut sums[product].0[..width];
                for (total, plane) in totals[product].iter_mut().zip(sums.chunks_mut(pixels)) {
                    *total += add_in_halves(plane).into();
                }
                sums.fill(R::ZERO);
            }
        }
    }
}

/// The sum of `values`, which it overwrites. Unlike a running sum, this vectorises.
fn add_in_halves<R: Float>(mut values: &mut [R]) -> R {
    while values.len() > 1 {
        let (kept, added) = values.split_at_mut(values.len().div_ceil(2));
        kept.iter_mut().zip(added).for_each(|(sum, term)| *sum = *sum + *term);
        values = kept;
    }
    values[0]
}
