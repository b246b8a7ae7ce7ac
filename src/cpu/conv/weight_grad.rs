//! The weight gradient.
//!
//! A task owns a block of the weights and a share of the tiles. For each tile it stages a window of
//! the input and the output's gradient, and adds their product to its sums. Where the weights are
//! too few to occupy the threads, the tiles are split into shares whose sums are added in order.

use std::ops::Range;

use super::geometry::{PixelTile, Reading, Tiling, dense, dot, for_each_offset, split_strides};
use super::lanes::Lanes;
use super::prologue::SourceSlot;
use super::window::{MAX_WINDOW, Stage, Window, flat_len};
use crate::Result;
use crate::cpu::blocks::{block, blocks_of, even_block, even_multiple, odd_pitch};
use crate::cpu::call::CpuCall;
use crate::cpu::kernels::{Dim, Elements, Float, MaskedDots, Row, TermOffsets, TileProduct};
use crate::cpu::sums::{MAX_TERMS, SumSlots, Sums, add_parts};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{ConvProblem, Operand};

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(
    problem: &ConvProblem,
    call: &CpuCall<R>,
    workers: Workers,
) -> Result<()> {
    let job = WgradJob::new(problem, call, workers);
    let (panels, block_len) =
        (job.width / job.panel, job.rows.len() * job.panel * job.lanes.bundle);
    let tiles = job.tiling.count();
    let share = workers.share(tiles, job.blocks());
    let shares = tiles.div_ceil(share);

    let mut layout = Layout::default();
    let values = layout.reserve::<R>(job.window.len)?;
    let gradient_len = job.panel * job.lanes.bundle * job.gradient_len;
    let gradient = layout.reserve::<R>(gradient_len)?;
    let mask = layout.reserve::<R>(if job.lanes.is_flat { job.gradient_len } else { 0 })?;
    let rounds = share * job.gradient_len.div_ceil(MAX_TERMS);
    let slots = SumSlots::reserve::<R>(&mut layout, panels, block_len, rounds)?;

    let tasks = job.blocks() * shares;
    let mut shared = Layout::default();
    let parts = shared.reserve::<R>(if shares > 1 { tasks * panels * block_len } else { 0 })?;
    let input = SourceSlot::reserve(problem, &mut shared)?;
    let part = |task, panel| (task * panels + panel) * block_len;

    let team = workers.allocate(tasks, layout, shared)?;
    let shared = team.shared;
    // SAFETY: the caller vouches for the call, and the slot is part of `shared`.
    let input = unsafe { input.fill(problem, call, shared, workers) }?;
    // SAFETY: the scratch was reserved for this job, and no two tasks share a result or a part.
    team.run(&|scratch, tasks| unsafe {
        let mut worker = WgradWorker {
            job: &job,
            input,
            stage: Stage::new(&job.window, scratch.get(values)),
            gradient: scratch.get(gradient),
            mask: scratch.get(mask),
            sums: slots.blocks(scratch),
            shape: [0; 4],
            steps: Vec::new(),
            vectors: Vec::new(),
        };
        worker.gradient.write_bytes(0, gradient_len);
        slots.clear::<R>(scratch);
        for task in tasks {
            let weights = job.block(task / shares);
            for tile in block(tiles, share, task % shares) {
                worker.add(&weights, job.tiling.tile(tile));
            }
            for ((panel, filters), sums) in
                blocks_of(&weights.filters, job.panel).enumerate().zip(&mut worker.sums)
            {
                let sums = sums.finish();
                if shares == 1 {
                    job.store(sums, &weights, filters);
                } else {
                    sums.copy_to_nonoverlapping(
                        shared.get::<R>(parts).add(part(task, panel)),
                        block_len,
                    );
                }
            }
        }
    });

    if shares > 1 {
        // SAFETY: every part has been written, and each block's parts belong to one index.
        workers.for_each(job.blocks(), &|index| unsafe {
            let (weights, parts) = (job.block(index), shared.get::<R>(parts));
            for (panel, filters) in blocks_of(&weights.filters, job.panel).enumerate() {
                let first = parts.add(part(index * shares, panel));
                add_parts(first, block_len, shares, panels * block_len);
                job.store(first, &weights, filters);
            }
        });
    }
    Ok(())
}

/// A block of the weights. Channels and filters count from a group's first.
struct WeightBlock {
    groups: Range<usize>,
    channels: Range<usize>,
    filters: Range<usize>,
}

/// A problem, cut into blocks and tiles.
struct WgradJob<'a, R: 'static> {
    problem: &'a ConvProblem,
    call: &'a CpuCall<'a, R>,
    lanes: Lanes<R>,
    tiling: Tiling,
    /// The input channels of a block.
    height: usize,
    /// The filters of a block.
    width: usize,
    /// The filters whose gradient is staged at a time.
    panel: usize,
    window: Window,
    /// Each of a block's channels and taps, in the window and in the sums.
    rows: Vec<Row>,
    /// The staged gradient of one filter.
    gradient_len: usize,
}

impl<'a, R: Float> WgradJob<'a, R> {
    fn new(problem: &'a ConvProblem, call: &'a CpuCall<'a, R>, workers: Workers) -> Self {
        let (config, lanes) = (call.config, Lanes::new(call));
        let readings = problem.axes.map(Reading::forward);
        let order = lanes.order(problem.input.strides, problem.in_channels);
        let height = even_block(problem.in_channels, config.rows / problem.taps());
        let (width, panel) = if lanes.is_flat {
            let width =
                even_block(problem.out_channels, config.columns.min(MAX_WINDOW / problem.taps()));
            (width, width)
        } else {
            let panel = lanes.panel(problem.out_channels);
            (even_multiple(problem.out_channels, config.columns / lanes.bundle, panel), panel)
        };

        let positions = problem.batch * problem.output_pixels();
        let mut limit = config.depth.min(positions.div_ceil(workers.count).max(MAX_TERMS));
        let (tiling, window) = loop {
            let tiling = Tiling::new(problem.batch, &readings, limit);
            let window = Window::new(&readings, tiling.shape, height, order);
            if window.len <= 2 * MAX_WINDOW || tiling.size() == 1 {
                break (tiling, window);
            }
            limit = tiling.size() * 3 / 4;
        };
        let taps = window.tap_offsets();
        let channels = (0..height).map(|channel| channel * window.channel_pitch);
        let pixels = channels.flat_map(|first| taps.iter().map(move |tap| first + tap));
        let rows = pixels
            .enumerate()
            .map(|(row, pixel)| Row::new(pixel, row * panel * lanes.bundle))
            .collect();
        let gradient_len = match lanes.is_flat {
            true => odd_pitch(tiling.shape[0] * window.position_pitches()[0]),
            false => tiling.size(),
        };
        Self { problem, call, lanes, tiling, height, width, panel, window, rows, gradient_len }
    }

    fn blocks(&self) -> usize {
        let ConvProblem { groups, in_channels, out_channels, .. } = self.problem;
        groups.div_ceil(self.lanes.bundle)
            * in_channels.div_ceil(self.height)
            * out_channels.div_ceil(self.width)
    }

    fn block(&self, index: usize) -> WeightBlock {
        let ConvProblem { in_channels, out_channels, .. } = *self.problem;
        let (down, across) = (in_channels.div_ceil(self.height), out_channels.div_ceil(self.width));
        WeightBlock {
            groups: block(self.problem.groups, self.lanes.bundle, index / across / down),
            channels: block(in_channels, self.height, index / across % down),
            filters: block(out_channels, self.width, index % across),
        }
    }

    /// # Safety
    /// `sums` must be those of one of the block's panels.
    unsafe fn store(&self, sums: *const R, weights: &WeightBlock, filters: Range<usize>) {
        let [filter_stride, strides @ ..] = self.problem.weight.strides;
        let [t, r, s] = self.problem.axes.map(|axis| axis.filter);
        let shape = [weights.channels.len(), t, r, s];
        let (filter_pitch, tap_pitch) = match self.lanes.is_flat {
            true => (shape.iter().product(), 1),
            false => (self.lanes.bundle, self.panel * self.lanes.bundle),
        };
        let group_stride = self.problem.out_channels * filter_stride;
        let across = [
            Dim { len: filters.len(), from: filter_pitch, to: filter_stride },
            Dim { len: weights.groups.len(), from: 1, to: group_stride },
        ];
        let first = weights.groups.start * group_stride
            + filters.start * filter_stride
            + weights.channels.start * strides[0];
        let dims = Dim::of_box(shape, dense(shape, tap_pitch), strides, across);
        // SAFETY: the block lies within the weight.
        unsafe { self.call.kernels.store(sums, self.call.at(Operand::Weight, first), &dims) }
    }
}

/// One thread's state. Its methods are sound for tasks of its job, in scratch reserved for that job.
struct WgradWorker<'a, R: 'static> {
    job: &'a WgradJob<'a, R>,
    /// After its prologue.
    input: Elements,
    stage: Stage<'a, R>,
    gradient: *mut R,
    /// By panel.
    sums: Vec<Sums<R>>,
    /// The shape of the tile that the fields below describe.
    shape: [usize; 4],
    /// One for each position, unless flat.
    steps: Vec<TermOffsets>,
    /// When flat, the vectors that hold positions, and the lanes that do.
    vectors: Vec<u32>,
    mask: *mut R,
}

impl<R: Float> WgradWorker<'_, R> {
    unsafe fn add(&mut self, weights: &WeightBlock, tile: PixelTile) {
        let job = self.job;
        let WgradJob { problem, call, lanes, .. } = job;
        let rows = &job.rows[..weights.channels.len() * problem.taps()];
        let (filter_stride, strides) = split_strides(problem.output.strides);
        let (filter_pitch, pitches) = match job.lanes.is_flat {
            true => (job.gradient_len, job.window.position_pitches()),
            false => (lanes.bundle, dense(tile.shape, job.panel * lanes.bundle)),
        };
        let (groups, input_strides) = (&weights.groups, problem.input.strides);
        let [input_groups, output_groups] =
            [problem.in_channels * input_strides[1], problem.out_channels * filter_stride]
                .map(|from| Dim { len: groups.len(), from, to: 1 });
        // SAFETY: the block and the tile lie within the problem, and are no larger than the job's.
        unsafe {
            self.describe(tile.shape);
            let first =
                groups.start * input_groups.from + weights.channels.start * input_strides[1];
            let (input, channels) = (self.input.at(first), weights.channels.len());
            self.stage.load(call.kernels, input, input_strides, channels, input_groups, tile);

            for (filters, sums) in blocks_of(&weights.filters, job.panel).zip(&mut self.sums) {
                let first = groups.start * output_groups.from
                    + filters.start * filter_stride
                    + dot(tile.origin, strides);
                let filter = Dim { len: filters.len(), from: filter_stride, to: filter_pitch };
                let dims = Dim::of_box(tile.shape, strides, pitches, [filter, output_groups]);
                call.kernels.load(call.at(Operand::Output, first), self.gradient, &dims);

                if job.lanes.is_flat {
                    for vectors in self.vectors.chunks(even_block(self.vectors.len(), MAX_TERMS)) {
                        let (sums, adds) = sums.next_round();
                        call.kernels.masked_dots(&MaskedDots {
                            left: self.gradient,
                            left_pitch: filter_pitch,
                            left_rows: filters.len(),
                            right: self.stage.values,
                            right_rows: rows,
                            vectors,
                            mask: self.mask,
                            sums,
                            adds,
                        });
                    }
                } else {
                    for steps in self.steps.chunks(even_block(self.steps.len(), MAX_TERMS)) {
                        let (sums, adds) = sums.next_round();
                        lanes.tiles.multiply(&TileProduct {
                            left: self.stage.values,
                            rows,
                            right: self.gradient,
                            columns: filters.len() * lanes.bundle,
                            steps,
                            sums,
                            adds,
                        });
                    }
                }
            }
        }
    }

    /// Lists the positions of a tile of this shape.
    unsafe fn describe(&mut self, shape: [usize; 4]) {
        if std::mem::replace(&mut self.shape, shape) == shape {
            return;
        }
        let WgradJob { window, panel, gradient_len, lanes, .. } = self.job;
        let pitches = window.position_pitches();
        if lanes.is_flat {
            // SAFETY: the mask is as long as one filter's gradient, which holds every position.
            let mask = unsafe {
                self.mask.write_bytes(0, *gradient_len);
                std::slice::from_raw_parts_mut(self.mask, *gradient_len)
            };
            for_each_offset(shape, pitches, |offset| mask[offset] = R::KEEP);
            self.vectors.clear();
            let vectors = [shape[0], shape[1], 1, flat_len(shape, pitches).div_ceil(lanes.count)];
            let pitches = [pitches[0], pitches[1], 0, lanes.count];
            for_each_offset(vectors, pitches, |offset| self.vectors.push(offset as u32));
        } else {
            self.steps.clear();
            for_each_offset(shape, pitches, |offset| {
                self.steps.push(TermOffsets::new(offset, self.steps.len() * panel * lanes.bundle));
            });
        }
    }
}
