//! The weight gradient.
//!
//! A task owns a block of the weights and a share of the tiles. For each tile it stages a window of
//! the input and the output's gradient, and adds their product to its sums. Where the weights are
//! too few to occupy the threads, the tiles are split into shares whose sums are added in order.

use std::ops::Range;

use super::geometry::{Reading, Tile, Tiling, dense, dot, for_each_offset, split_strides};
use super::window::{MAX_WINDOW, Order, Stage, Window, flat_len};
use crate::Result;
use crate::cpu::blocks::{block, blocks, even_block, even_multiple, odd_pitch};
use crate::cpu::call::Call;
use crate::cpu::config::Method;
use crate::cpu::kernels::{Dim, Float, MaskedDots, Product, Step};
use crate::cpu::sums::{MAX_TERMS, SumSlots, Sums};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{ConvProblem, Operand};

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(problem: &ConvProblem, call: &Call<R>, workers: Workers) -> Result<()> {
    let job = Job::new(problem, call, workers);
    let (panels, block_len) = (job.width / job.panel, job.rows.len() * job.panel);
    let tiles = job.tiling.count();
    let share = tiles.div_ceil(
        (1..=tiles).find(|shares| workers.are_filled_by(job.blocks() * shares)).unwrap_or(tiles),
    );
    let shares = tiles.div_ceil(share);

    let mut layout = Layout::default();
    let values = layout.reserve::<R>(job.window.len)?;
    let gradient = layout.reserve::<R>(job.panel * job.gradient_len)?;
    let mask = layout.reserve::<R>(if job.is_flat { job.gradient_len } else { 0 })?;
    let rounds = share * job.gradient_len.div_ceil(MAX_TERMS);
    let slots = SumSlots::reserve::<R>(&mut layout, panels, block_len, rounds)?;

    let tasks = job.blocks() * shares;
    let mut shared = Layout::default();
    let parts = shared.reserve::<R>(if shares > 1 { tasks * panels * block_len } else { 0 })?;
    let part = |task, panel| (task * panels + panel) * block_len;

    // SAFETY: the scratch was reserved for this job, and no two tasks share a result or a part.
    let shared = workers.run(tasks, layout, shared, &|scratch, shared, tasks| unsafe {
        let mut worker = Worker {
            job: &job,
            stage: Stage::new(&job.window, scratch.get(values)),
            gradient: scratch.get(gradient),
            mask: scratch.get(mask),
            sums: slots.blocks(scratch),
            shape: [0; 4],
            steps: Vec::new(),
            vectors: Vec::new(),
        };
        worker.gradient.write_bytes(0, job.panel * job.gradient_len);
        slots.clear::<R>(scratch);
        for task in tasks {
            let weights = job.block(task / shares);
            for tile in block(tiles, share, task % shares) {
                worker.add(&weights, job.tiling.tile(tile));
            }
            for ((panel, filters), sums) in job.panels(&weights).enumerate().zip(&mut worker.sums) {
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
    })?;

    if shares > 1 {
        // SAFETY: every part has been written, and each block's parts belong to one index.
        workers.for_each(job.blocks(), &|index| unsafe {
            let (weights, parts) = (job.block(index), shared.get::<R>(parts));
            for (panel, filters) in job.panels(&weights).enumerate() {
                let first = parts.add(part(index * shares, panel));
                let sums = std::slice::from_raw_parts_mut(first, block_len);
                for other in 1..shares {
                    let other = parts.add(part(index * shares + other, panel));
                    for (sum, &term) in
                        sums.iter_mut().zip(std::slice::from_raw_parts(other, block_len))
                    {
                        *sum = *sum + term;
                    }
                }
                job.store(sums.as_ptr(), &weights, filters);
            }
        });
    }
    Ok(())
}

/// A block of one group's weights. Channels and filters count from the group's first.
struct Weights {
    group: usize,
    channels: Range<usize>,
    filters: Range<usize>,
}

/// A problem, cut into blocks and tiles.
struct Job<'a, R: 'static> {
    problem: &'a ConvProblem,
    call: &'a Call<'a, R>,
    /// Whether vectors hold pixels, and not filters.
    is_flat: bool,
    tiling: Tiling,
    /// The input channels of a block.
    height: usize,
    /// The filters of a block.
    width: usize,
    /// The filters whose gradient is staged at a time.
    panel: usize,
    window: Window,
    /// The window offset of each of a block's channels and taps.
    rows: Vec<u32>,
    /// The staged gradient of one filter.
    gradient_len: usize,
}

impl<'a, R: Float> Job<'a, R> {
    fn new(problem: &'a ConvProblem, call: &'a Call<'a, R>, workers: Workers) -> Self {
        let (config, lanes) = (call.config, call.kernels.lanes);
        let readings = problem.axes.map(Reading::forward);
        let is_flat = config.method == Method::Pixels;
        let height = even_block(problem.in_channels, config.rows / problem.taps());
        let (order, width, panel) = if is_flat {
            let width =
                even_block(problem.out_channels, config.columns.min(MAX_WINDOW / problem.taps()));
            (Order::Flat(lanes), width, width)
        } else {
            let panel = even_multiple(problem.out_channels, call.kernels.panel(), lanes);
            let width = even_multiple(problem.out_channels, config.columns, panel);
            (Order::like(problem.input.strides, problem.in_channels), width, panel)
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
        let rows =
            channels.flat_map(|first| taps.iter().map(move |tap| (first + tap) as u32)).collect();
        let gradient_len = match is_flat {
            true => odd_pitch(tiling.shape[0] * window.position_pitches()[0]),
            false => tiling.size(),
        };
        Self { problem, call, is_flat, tiling, height, width, panel, window, rows, gradient_len }
    }

    fn blocks(&self) -> usize {
        let ConvProblem { groups, in_channels, out_channels, .. } = self.problem;
        groups * in_channels.div_ceil(self.height) * out_channels.div_ceil(self.width)
    }

    fn block(&self, index: usize) -> Weights {
        let ConvProblem { in_channels, out_channels, .. } = *self.problem;
        let (down, across) = (in_channels.div_ceil(self.height), out_channels.div_ceil(self.width));
        Weights {
            group: index / across / down,
            channels: block(in_channels, self.height, index / across % down),
            filters: block(out_channels, self.width, index % across),
        }
    }

    /// The filters of each of a block's panels, counted from the first group.
    fn panels(&self, weights: &Weights) -> impl Iterator<Item = Range<usize>> {
        let first = weights.group * self.problem.out_channels + weights.filters.start;
        blocks(weights.filters.len(), self.panel)
            .map(move |panel| first + panel.start..first + panel.end)
    }

    /// # Safety
    /// `sums` must be those of one of the block's panels.
    unsafe fn store(&self, sums: *const R, weights: &Weights, filters: Range<usize>) {
        let [filter_stride, strides @ ..] = self.problem.weight.strides;
        let [t, r, s] = self.problem.axes.map(|axis| axis.filter);
        let shape = [weights.channels.len(), t, r, s];
        let (filter_pitch, tap_pitch) =
            if self.is_flat { (shape.iter().product(), 1) } else { (1, self.panel) };
        let filter = Dim { len: filters.len(), from: filter_pitch, to: filter_stride };
        let first = filters.start * filter_stride + weights.channels.start * strides[0];
        let dims = filter.and_box(shape, dense(shape, tap_pitch), strides);
        // SAFETY: the block lies within the weight.
        unsafe { self.call.kernels.store(sums, self.call.at(Operand::Weight, first), &dims) }
    }
}

/// One thread's state. Its methods are sound for tasks of its job, in scratch reserved for that job.
struct Worker<'a, R: 'static> {
    job: &'a Job<'a, R>,
    stage: Stage<'a, R>,
    gradient: *mut R,
    /// By panel.
    sums: Vec<Sums<R>>,
    /// The shape of the tile that the fields below describe.
    shape: [usize; 4],
    /// One for each position, unless flat.
    steps: Vec<Step>,
    /// When flat, the vectors that hold positions, and the lanes that do.
    vectors: Vec<u32>,
    mask: *mut R,
}

impl<R: Float> Worker<'_, R> {
    unsafe fn add(&mut self, weights: &Weights, tile: Tile) {
        let job = self.job;
        let Job { problem, call, .. } = job;
        let rows = &job.rows[..weights.channels.len() * problem.taps()];
        let (filter_stride, strides) = split_strides(problem.output.strides);
        let (filter_pitch, pitches) = match job.is_flat {
            true => (job.gradient_len, job.window.position_pitches()),
            false => (1, dense(tile.shape, job.panel)),
        };
        // SAFETY: the block and the tile lie within the problem, and are no larger than the job's.
        unsafe {
            self.describe(tile.shape);
            let channel = weights.group * problem.in_channels + weights.channels.start;
            let input = call.at(Operand::Input, channel * problem.input.strides[1]);
            self.stage.load(
                call.kernels,
                input,
                problem.input.strides,
                weights.channels.len(),
                tile,
            );

            for (filters, sums) in job.panels(weights).zip(&mut self.sums) {
                let first = filters.start * filter_stride + dot(tile.origin, strides);
                let filter = Dim { len: filters.len(), from: filter_stride, to: filter_pitch };
                let dims = filter.and_box(tile.shape, strides, pitches);
                call.kernels.load(call.at(Operand::Output, first), self.gradient, &dims);

                if job.is_flat {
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
                        call.kernels.multiply(&Product {
                            scalars: self.stage.values,
                            rows,
                            vectors: self.gradient,
                            columns: filters.len(),
                            steps,
                            sums,
                            pitch: job.panel,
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
        let Job { window, panel, gradient_len, is_flat, call, .. } = self.job;
        let (pitches, lanes) = (window.position_pitches(), call.kernels.lanes);
        if *is_flat {
            // SAFETY: the mask is as long as one filter's gradient, which holds every position.
            let mask = unsafe {
                self.mask.write_bytes(0, *gradient_len);
                std::slice::from_raw_parts_mut(self.mask, *gradient_len)
            };
            for_each_offset(shape, pitches, |offset| mask[offset] = R::KEEP);
            self.vectors.clear();
            let vectors = [shape[0], shape[1], 1, flat_len(shape, pitches).div_ceil(lanes)];
            let pitches = [pitches[0], pitches[1], 0, lanes];
            for_each_offset(vectors, pitches, |offset| self.vectors.push(offset as u32));
        } else {
            self.steps.clear();
            for_each_offset(shape, pitches, |offset| {
                let vector = (self.steps.len() * panel) as u32;
                self.steps.push(Step { scalar: offset as u32, vector });
            });
        }
    }
}
