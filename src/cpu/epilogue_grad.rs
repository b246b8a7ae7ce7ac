//! The backward pass through a bias, an activation and a gate: one pass over memory.
//!
//! A task takes some whole channels of some rows, a block at a time. The cut does not depend on the
//! number of threads, and sums are kept in float64, so they are accurate and always the same.

use std::ops::Range;
use std::slice;

use super::call::Call;
use super::kernels::{Derivative, Dim, Float};
use super::workers::{Layout, Workers};
use crate::Result;
use crate::backend::Host;
use crate::problem::{EpilogueGradProblem, Operand};

/// The values in a block. Those of three tensors, and the sums, fit the first-level cache.
const BLOCK: usize = 1024;
/// Rows are cut only while there are fewer tasks than this, since each cut adds partial sums.
const ENOUGH_TASKS: usize = 256;
const FEWEST_BLOCKS_IN_A_TASK: usize = 16;
/// The multiply-adds that take as long as one element.
const WORK_FOR_AN_ELEMENT: f64 = 8.0;

/// # Safety
/// As for [`Backend::run`](crate::backend::Backend::run).
pub unsafe fn run<R: Float>(
    problem: &EpilogueGradProblem,
    call: &Call<R>,
    host: &dyn Host,
) -> Result<()> {
    let &EpilogueGradProblem { rows, channels, pixels, .. } = problem;
    let tile_channels = (BLOCK / pixels).clamp(1, channels);
    let tiles = channels.div_ceil(tile_channels);
    let fewest_rows = (FEWEST_BLOCKS_IN_A_TASK * BLOCK).div_ceil(tile_channels * pixels);
    let part_rows = rows.div_ceil(ENOUGH_TASKS.div_ceil(tiles)).max(fewest_rows);
    let parts = rows.div_ceil(part_rows);

    let mut shared = Layout::default();
    let partials =
        [shared.reserve::<f64>(parts * channels)?, shared.reserve::<f64>(parts * channels)?];
    let workers = Workers::new(host, WORK_FOR_AN_ELEMENT * problem.elements() as f64);
    let team = workers.allocate(parts * tiles, Layout::default(), shared)?;
    let scratch = team.shared;
    team.run(&|_, tasks| {
        let mut walker = Walker::new(problem, call);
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
            unsafe { walker.walk(own_rows, own, totals) };
        }
    });

    for product in (0..2).filter(|&product| problem.writes_sums[product]) {
        // SAFETY: the tasks have ended, and between them wrote every partial sum.
        let partials = unsafe {
            slice::from_raw_parts(scratch.get::<f64>(partials[product]), parts * channels)
        };
        let mut totals = [R::ZERO; BLOCK];
        for first in (0..channels).step_by(BLOCK) {
            let len = BLOCK.min(channels - first);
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

/// One thread's blocks.
struct Walker<'a, R: 'static> {
    problem: &'a EpilogueGradProblem,
    call: &'a Call<'a, R>,
    /// The given gradient and the value, which become the gradients of the value and of `up`.
    blocks: [[R; BLOCK]; 2],
    /// Ones, where there is no `up` to read.
    ups: [R; BLOCK],
    column_sums: [[f64; BLOCK]; 2],
}

impl<'a, R: Float> Walker<'a, R> {
    fn new(problem: &'a EpilogueGradProblem, call: &'a Call<'a, R>) -> Self {
        let (blocks, ups) = ([[R::ZERO; BLOCK]; 2], [R::from_f64(1.0); BLOCK]);
        Self { problem, call, blocks, ups, column_sums: [[0.0; BLOCK]; 2] }
    }

    /// Takes these rows of these channels, and adds each channel's sums to `totals`.
    ///
    /// # Safety
    /// As for [`run`], and no other thread may take the same elements.
    unsafe fn walk(&mut self, rows: Range<usize>, channels: Range<usize>, totals: [&mut [f64]; 2]) {
        let pixels = self.problem.pixels;
        // More than a block of columns is always a single channel.
        let columns = channels.start * pixels..channels.end * pixels;
        for column in columns.clone().step_by(BLOCK) {
            let width = BLOCK.min(columns.end - column);
            self.column_sums.iter_mut().for_each(|sums| sums[..width].fill(0.0));
            for row in rows.clone().step_by(BLOCK / width) {
                let height = (BLOCK / width).min(rows.end - row);
                // SAFETY: the block lies within the caller's elements.
                unsafe { self.take_block([row, column], [height, width]) };
            }
            for product in (0..2).filter(|&product| self.problem.writes_sums[product]) {
                let planes = self.column_sums[product][..width].chunks(pixels);
                for (total, plane) in totals[product].iter_mut().zip(planes) {
                    *total += plane.iter().sum::<f64>();
                }
            }
        }
    }

    /// # Safety
    /// As for [`Walker::walk`], with at most a block of elements.
    unsafe fn take_block(&mut self, [row, column]: [usize; 2], [height, width]: [usize; 2]) {
        let Self { problem, call, blocks, ups, column_sums } = self;
        let (pitch, len) = (problem.channels * problem.pixels, height * width);
        let at = |operand| call.at(operand, row * pitch + column);
        let dims = |from, to| [Dim { len: width, from: 1, to: 1 }, Dim { len: height, from, to }];
        let [grads, values] = blocks.each_mut().map(|block| &mut block[..len]);
        // SAFETY: the problem says which tensors exist, and the caller vouches for the block.
        unsafe {
            let load = |operand, block: &mut [R]| {
                call.kernels.load(at(operand), block.as_mut_ptr(), &dims(pitch, width));
            };
            load(Operand::Output, grads);
            if problem.reads_value() {
                load(Operand::PreActivation, values);
            }
            if problem.reads_up() {
                load(Operand::Up, ups);
            }
            if problem.reads_value() || problem.reads_up() {
                let activation = problem.activation;
                call.kernels.differentiate(Derivative { activation, grads, values, ups });
            }
        }
        for (product, block) in blocks.iter().enumerate() {
            if problem.writes_grads[product] {
                let to = at(EpilogueGradProblem::GRADS[product]);
                // SAFETY: as for the loads.
                unsafe { call.kernels.store(block.as_ptr(), to, &dims(width, pitch)) };
            }
            if problem.writes_sums[product] {
                for row in block[..len].chunks_exact(width) {
                    for (sum, &term) in column_sums[product].iter_mut().zip(row) {
                        *sum += term.into();
                    }
                }
            }
        }
    }
}
