//! Products on the register tile.
//!
//! One factor supplies the tile's vectors, and is packed a panel at a time, just before its use.
//! The other is broadcast, from a block that keeps its own order. Either may be the weight.

use std::ops::Range;

use super::results::Block;
use super::weights;
use crate::Result;
use crate::cpu::blocks::{block, blocks, even_block, even_multiple, odd_pitch};
use crate::cpu::call::Call;
use crate::cpu::config::Method;
use crate::cpu::kernels::{Dim, Float, Product, Step};
use crate::cpu::sums::{MAX_TERMS, SumSlots};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{MatmulProblem, MatrixLayout, Operand};

/// Every register tile's height divides this.
const ROW_UNIT: usize = 24;

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(
    problem: &MatmulProblem,
    call: &Call<R>,
    workers: Workers,
) -> Result<()> {
    let (kernels, config) = (call.kernels, call.config);
    let transposed = config.method == Method::Pixels;
    // From the result's rows and columns to the broadcast side and the packed side, and back.
    let [broadcast, packed] = orient(transposed, [problem.rows, problem.columns]);
    let panel = even_multiple(packed, kernels.panel(), kernels.lanes);
    let mut limits = orient(transposed, [config.rows, config.columns]);
    let (height, width) = loop {
        let height = even_multiple(broadcast, limits[0], ROW_UNIT).min(broadcast);
        let width = even_multiple(packed, limits[1], panel);
        let tasks = broadcast.div_ceil(height) * packed.div_ceil(width);
        if workers.are_filled_by(tasks) || (height <= ROW_UNIT && width == panel) {
            break (height, width);
        }
        let narrows = width > panel && (2 * width >= height || height <= ROW_UNIT);
        limits = if narrows { [height, width - 1] } else { [height - 1, width] };
    };
    let depth = even_block(problem.depth, config.depth);
    let round = even_block(depth, MAX_TERMS);
    let (panels, packed_blocks) = (width / panel, packed.div_ceil(width));

    let source = orient(transposed, [problem.input, problem.weight])[0];
    let staged = if source.outer_stride == 1 && source.depth_stride != 1 {
        Pitches { outer: 1, depth: odd_pitch(height) }
    } else {
        Pitches { outer: odd_pitch(depth), depth: 1 }
    };
    let in_panel = Pitches { outer: 1, depth: panel };
    let rows: Vec<_> = (0..height).map(|row| (row * staged.outer) as u32).collect();
    let steps: Vec<_> = (0..depth)
        .map(|term| Step { scalar: (term * staged.depth) as u32, vector: (term * panel) as u32 })
        .collect();

    let mut layout = Layout::default();
    let scalars = layout.reserve::<R>((height * staged.outer).max(depth * staged.depth))?;
    let vectors = layout.reserve::<R>(depth * panel)?;
    let bias = layout.reserve::<R>(height.max(panel))?;
    let rounds = problem.depth.div_ceil(depth) * depth.div_ceil(round);
    let count = problem.products() * panels;
    let slots = SumSlots::reserve::<R>(&mut layout, count, height * panel, rounds)?;

    let tasks = broadcast.div_ceil(height) * packed_blocks;
    // SAFETY: blocks lie within the problem's tensors, are staged in room that was reserved for the
    // largest of them, and are stored by one task each.
    workers.run(tasks, layout, Layout::default(), &|scratch, _, tasks| unsafe {
        let [scalars, vectors, bias] = [scalars, vectors, bias].map(|slot| scratch.get::<R>(slot));
        if !packed.is_multiple_of(panel) {
            vectors.write_bytes(0, depth * panel);
            bias.write_bytes(0, panel);
            slots.clear::<R>(scratch);
        }
        let mut sums = slots.blocks::<R>(scratch);
        for task in tasks {
            let lines = block(broadcast, height, task / packed_blocks);
            let span = block(packed, width, task % packed_blocks);
            let strips =
                || blocks(span.len(), panel).map(|s| span.start + s.start..span.start + s.end);
            for terms in blocks(problem.depth, depth) {
                for (product, weight) in weights(problem).enumerate() {
                    let [first, second] =
                        orient(transposed, [(Operand::Input, problem.input), weight]);
                    if transposed || product == 0 {
                        stage(call, first, &lines, &terms, scalars, staged);
                    }
                    for (strip, sums) in strips().zip(&mut sums[product * panels..]) {
                        stage(call, second, &strip, &terms, vectors, in_panel);
                        for steps in steps[..terms.len()].chunks(round) {
                            let (sums, adds) = sums.next_round();
                            kernels.multiply(&Product {
                                scalars,
                                rows: &rows[..lines.len()],
                                vectors,
                                columns: strip.len(),
                                steps,
                                sums,
                                pitch: panel,
                                adds,
                            });
                        }
                    }
                }
            }
            for (index, strip) in strips().enumerate() {
                let [rows, columns] = orient(transposed, [lines.clone(), strip]);
                let up = sums.get_mut(panels + index).map(|up| up.finish());
                Block { rows, columns, sums: sums[index].finish(), up, pitch: panel, transposed }
                    .store(problem, call, bias);
            }
        }
    })?;
    Ok(())
}

fn orient<T>(transposed: bool, [first, second]: [T; 2]) -> [T; 2] {
    if transposed { [second, first] } else { [first, second] }
}

/// The layout of a factor's block in scratch.
#[derive(Clone, Copy)]
struct Pitches {
    outer: usize,
    depth: usize,
}

/// # Safety
/// The block must lie within the factor, and `to` must have room for it.
unsafe fn stage<R: Float>(
    call: &Call<R>,
    (operand, layout): (Operand, MatrixLayout),
    outer: &Range<usize>,
    terms: &Range<usize>,
    to: *mut R,
    pitches: Pitches,
) {
    let first = outer.start * layout.outer_stride + terms.start * layout.depth_stride;
    let dims = [
        Dim { len: outer.len(), from: layout.outer_stride, to: pitches.outer },
        Dim { len: terms.len(), from: layout.depth_stride, to: pitches.depth },
    ];
    // SAFETY: the caller vouches for both sides.
    unsafe { call.kernels.load(call.at(operand, first), to, &dims) }
}
