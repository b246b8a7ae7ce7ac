//! The forward pass and the data gradient.
//!
//! A task owns a tile of positions and a block of result channels. For each block of source
//! channels it stages a window, packs the weights, and adds to the sums of every phase.

use std::ops::Range;

use super::geometry::{
    Phase, Reading, Tile, Tiling, dense, dot, for_each_offset, phases, split_strides,
};
use super::window::{MAX_WINDOW, Order, Stage, Window, flat_len, flat_pitches};
use crate::Result;
use crate::cpu::blocks::{block, blocks, even_block, even_multiple, odd_pitch};
use crate::cpu::call::Call;
use crate::cpu::config::Method;
use crate::cpu::kernels::{Bias, Dim, Epilogue, Float, Product, Step};
use crate::cpu::sums::{MAX_TERMS, SumSlots, Sums};
use crate::cpu::workers::{Layout, Workers};
use crate::problem::{ConvPass, ConvProblem, Operand};

/// The packed weights, unless one channel needs more.
const MAX_WEIGHTS: usize = 1 << 16;
/// Tiles are not cut below this many positions to make work for more threads.
const MIN_TILE: usize = 24;

/// # Safety
/// As for [`super::run`].
pub unsafe fn run<R: Float>(problem: &ConvProblem, call: &Call<R>, workers: Workers) -> Result<()> {
    let pass = Pass::new(problem);
    if pass.readings.iter().any(Reading::has_gaps) {
        let len = problem.span(pass.result.operand);
        let share = len.div_ceil(workers.count);
        workers.for_each(len.div_ceil(share), &|index| {
            let part = block(len, share, index);
            // SAFETY: the result is dense, and the parts are disjoint.
            unsafe { call.kernels.clear(call.at(pass.result.operand, part.start), part.len()) }
        });
    }
    if pass.phases.is_empty() {
        return Ok(());
    }
    let job = Job::new(pass, call, workers);
    let Job { pass, tiling, window, width, panel, depth, .. } = &job;

    let mut layout = Layout::default();
    let values = layout.reserve::<R>(window.len)?;
    let weights_len = panel * depth * problem.taps();
    let weights = layout.reserve::<R>(weights_len)?;
    let bias = layout.reserve::<R>(*panel)?;
    let rounds =
        pass.source.channels.div_ceil(*depth) * (depth * pass.most_taps()).div_ceil(job.round);
    let count = width / panel * pass.phases.len();
    let slots = SumSlots::reserve::<R>(&mut layout, count, job.sums_len, rounds)?;

    let (channel_blocks, tiles) = (pass.result.channels.div_ceil(*width), tiling.count());
    let tasks = problem.groups * tiles * channel_blocks;
    // SAFETY: the scratch was reserved for this job, and no two tasks share a result.
    workers.run(tasks, layout, Layout::default(), &|scratch, _, tasks| unsafe {
        let mut worker = Worker {
            job: &job,
            stage: Stage::new(window, scratch.get(values)),
            weights: scratch.get(weights),
            packed: None,
            bias: scratch.get(bias),
            sums: slots.blocks(scratch),
            positions: Vec::new(),
            positions_shape: [0; 4],
        };
        if job.is_flat || !pass.result.channels.is_multiple_of(*panel) {
            worker.weights.write_bytes(0, weights_len);
            worker.bias.write_bytes(0, *panel);
            slots.clear::<R>(scratch);
        }
        for task in tasks {
            let channels = block(pass.result.channels, *width, task % channel_blocks);
            let (group, tile) = (task / channel_blocks / tiles, task / channel_blocks % tiles);
            worker.run(group, tiling.tile(tile), channels);
        }
    })?;
    Ok(())
}

/// The source or the result.
struct Side {
    operand: Operand,
    /// In one group.
    channels: usize,
    strides: [usize; 5],
    /// Between the weights of this side's channels.
    weight_stride: usize,
}

/// What is computed, in terms that serve both passes.
struct Pass<'a> {
    problem: &'a ConvProblem,
    source: Side,
    result: Side,
    readings: [Reading; 3],
    phases: Vec<Phase>,
}

impl<'a> Pass<'a> {
    fn new(problem: &'a ConvProblem) -> Self {
        let input = Side {
            operand: Operand::Input,
            channels: problem.in_channels,
            strides: problem.input.strides,
            weight_stride: problem.weight.strides[1],
        };
        let output = Side {
            operand: Operand::Output,
            channels: problem.out_channels,
            strides: problem.output.strides,
            weight_stride: problem.weight.strides[0],
        };
        let (source, result, readings) = match problem.pass {
            ConvPass::InputGrad => (output, input, problem.axes.map(Reading::backward)),
            _ => (input, output, problem.axes.map(Reading::forward)),
        };
        Self { problem, source, result, phases: phases(&readings), readings }
    }

    /// The taps of the longest phase.
    fn most_taps(&self) -> usize {
        self.phases.iter().map(|phase| phase.taps.len()).max().unwrap_or(1)
    }
}

/// A pass, cut into tasks.
struct Job<'a, R: 'static> {
    pass: Pass<'a>,
    call: &'a Call<'a, R>,
    /// Whether vectors hold pixels, and not channels.
    is_flat: bool,
    tiling: Tiling,
    /// The result channels of a task.
    width: usize,
    /// The result channels whose weights are packed at a time.
    panel: usize,
    /// The source channels that are staged at a time.
    depth: usize,
    /// The terms of one round of sums.
    round: usize,
    window: Window,
    /// Between packed weights: for result channels, and for taps.
    weight_pitches: [usize; 2],
    /// Where each result channel's packed weights start.
    weight_rows: Vec<u32>,
    /// Each phase's terms, by source channel and then tap.
    steps: Vec<Vec<Step>>,
    /// The sums of one panel and phase.
    sums_len: usize,
}

impl<'a, R: Float> Job<'a, R> {
    fn new(pass: Pass<'a>, call: &'a Call<'a, R>, workers: Workers) -> Self {
        let (config, lanes, taps) = (call.config, call.kernels.lanes, pass.problem.taps());
        let (channels, groups) = (pass.result.channels, pass.problem.groups);
        let is_flat = config.method == Method::Pixels;
        let order = match is_flat {
            true => Order::Flat(lanes),
            false => Order::like(pass.source.strides, pass.source.channels),
        };

        let unit = if is_flat { 1 } else { even_multiple(channels, call.kernels.panel(), lanes) };
        let phases = pass.phases.len();
        let mut width_limit =
            if is_flat { config.columns.min(MAX_WEIGHTS / taps) } else { config.columns };
        width_limit = width_limit.min(config.rows * config.columns / phases / config.rows.min(128));
        let mut width = even_multiple(channels, width_limit, unit);
        let mut limit = config.rows.min(config.rows * config.columns / (width * phases));
        let (tiling, channel_len) = loop {
            let tiling = Tiling::new(pass.problem.batch, &pass.readings, limit);
            let channel_len = Window::new(&pass.readings, tiling.shape, 1, order).len;
            let is_filled =
                workers.are_filled_by(groups * tiling.count() * channels.div_ceil(width));
            if channel_len > MAX_WINDOW && tiling.size() > 1 {
                limit = tiling.size() / 2;
            } else if !is_filled && width > unit.max(MIN_TILE) && 4 * width >= tiling.size() {
                width = even_multiple(channels, width - 1, unit);
            } else if !is_filled && tiling.size() > MIN_TILE {
                limit = tiling.size() * 3 / 4;
            } else {
                break (tiling, channel_len);
            }
        };
        let panel = if is_flat { width } else { unit };
        let depth_limit = (config.depth / pass.most_taps())
            .min(MAX_WINDOW / channel_len)
            .min(MAX_WEIGHTS / (panel * taps));
        let depth = even_block(pass.source.channels, depth_limit);
        let window = Window::new(&pass.readings, tiling.shape, depth, order);

        let weight_pitches = if is_flat { [depth * taps, 1] } else { [1, panel] };
        let tap_offsets = window.tap_offsets();
        let step = |channel: usize, tap: usize| {
            let pixel = (channel * window.channel_pitch + tap_offsets[tap]) as u32;
            let weight = ((channel * taps + tap) * weight_pitches[1]) as u32;
            let (scalar, vector) = if is_flat { (weight, pixel) } else { (pixel, weight) };
            Step { scalar, vector }
        };
        let steps = |phase: &Phase| {
            (0..depth).flat_map(|c| phase.taps.iter().map(move |&tap| step(c, tap))).collect()
        };
        let channel_sums = match is_flat {
            true => odd_pitch(tiling.shape[0] * flat_pitches(&window, tiling.shape, lanes)[0]),
            false => tiling.size(),
        };
        Self {
            call,
            is_flat,
            tiling,
            width,
            panel,
            depth,
            round: even_block(depth * pass.most_taps(), MAX_TERMS),
            weight_pitches,
            weight_rows: (0..panel).map(|row| (row * weight_pitches[0]) as u32).collect(),
            steps: pass.phases.iter().map(steps).collect(),
            sums_len: panel * channel_sums,
            window,
            pass,
        }
    }

    /// Between a tile's sums: for channels, and for positions.
    fn sum_pitches(&self, tile: Tile) -> (usize, [usize; 4]) {
        if self.is_flat {
            let pitches = flat_pitches(&self.window, self.tiling.shape, self.call.kernels.lanes);
            (self.sums_len / self.panel, pitches)
        } else {
            (1, dense(tile.shape, self.panel))
        }
    }
}

/// One thread's state. Its methods are sound for tasks of its job, in scratch reserved for that job.
struct Worker<'a, R: 'static> {
    job: &'a Job<'a, R>,
    stage: Stage<'a, R>,
    weights: *mut R,
    /// The group, result channel and source channel of the first packed weight.
    packed: Option<[usize; 3]>,
    bias: *mut R,
    /// By panel and then phase.
    sums: Vec<Sums<R>>,
    /// The window offset of each position, in a tile of `positions_shape`.
    positions: Vec<u32>,
    positions_shape: [usize; 4],
}

impl<R: Float> Worker<'_, R> {
    unsafe fn run(&mut self, group: usize, tile: Tile, channels: Range<usize>) {
        let Job { pass, call, window, panel, depth, is_flat, .. } = self.job;
        let source = &pass.source;
        if !is_flat && self.positions_shape != tile.shape {
            self.positions_shape = tile.shape;
            self.positions.clear();
            let pitches = window.position_pitches();
            for_each_offset(tile.shape, pitches, |offset| self.positions.push(offset as u32));
        }
        let panels = || {
            let panels = blocks(channels.len(), *panel);
            panels.map(|panel| channels.start + panel.start..channels.start + panel.end).enumerate()
        };
        // SAFETY: the channels and the tile lie within the problem, and are no larger than the job's.
        unsafe {
            for sources in blocks(source.channels, *depth) {
                let first = (group * source.channels + sources.start) * source.strides[1];
                let first = call.at(source.operand, first);
                self.stage.load(call.kernels, first, source.strides, sources.len(), tile);
                for (panel, results) in panels() {
                    self.pack(group, &results, &sources);
                    for phase in 0..pass.phases.len() {
                        self.multiply(panel, phase, tile, results.len(), sources.len());
                    }
                }
            }
            for (panel, results) in panels() {
                for phase in 0..pass.phases.len() {
                    let first = group * pass.result.channels + results.start;
                    self.store(panel, phase, tile, first..first + results.len());
                }
            }
        }
    }

    unsafe fn pack(&mut self, group: usize, results: &Range<usize>, sources: &Range<usize>) {
        let Job { pass: Pass { problem, source, result, .. }, call, weight_pitches, .. } = self.job;
        let key = Some([group, results.start, sources.start]);
        if std::mem::replace(&mut self.packed, key) == key {
            return;
        }
        let [filter_stride, _, tap_strides @ ..] = problem.weight.strides;
        let first = group * problem.out_channels * filter_stride
            + results.start * result.weight_stride
            + sources.start * source.weight_stride;
        let [t, r, s] = problem.axes.map(|axis| axis.filter);
        let (lens, pitches) = ([sources.len(), t, r, s], dense([0, t, r, s], weight_pitches[1]));
        let strides = [source.weight_stride, tap_strides[0], tap_strides[1], tap_strides[2]];
        let channel = Dim { len: results.len(), from: result.weight_stride, to: weight_pitches[0] };
        let dims = channel.and_box(lens, strides, pitches);
        // SAFETY: the channels lie within the weight, and are no more than a panel's.
        unsafe { call.kernels.load(call.at(Operand::Weight, first), self.weights, &dims) }
    }

    unsafe fn multiply(
        &mut self,
        panel: usize,
        phase: usize,
        tile: Tile,
        results: usize,
        sources: usize,
    ) {
        let job = self.job;
        let (kernels, phases) = (job.call.kernels, &job.pass.phases);
        let (channel_pitch, sum_pitches) = job.sum_pitches(tile);
        for steps in job.steps[phase][..sources * phases[phase].taps.len()].chunks(job.round) {
            // SAFETY: the steps and positions lie within the window and the packed weights, both of
            // which have room for whole vectors, as the sums do.
            unsafe {
                let (sums, adds) = self.sums[panel * phases.len() + phase].next_round();
                if !job.is_flat {
                    kernels.multiply(&Product {
                        scalars: self.stage.values,
                        rows: &self.positions,
                        vectors: self.weights,
                        columns: results,
                        steps,
                        sums,
                        pitch: job.panel,
                        adds,
                    });
                    continue;
                }
                let pitches = job.window.position_pitches();
                for plane in 0..tile.shape[0] * tile.shape[1] {
                    let plane = [plane / tile.shape[1], plane % tile.shape[1], 0, 0];
                    kernels.multiply(&Product {
                        scalars: self.weights,
                        rows: &job.weight_rows[..results],
                        vectors: self.stage.values.add(dot(plane, pitches)),
                        columns: flat_len(tile.shape, pitches),
                        steps,
                        sums: sums.add(dot(plane, sum_pitches)),
                        pitch: channel_pitch,
                        adds,
                    });
                }
            }
        }
    }

    /// `channels` count from the first group.
    unsafe fn store(&mut self, panel: usize, phase: usize, tile: Tile, channels: Range<usize>) {
        let job = self.job;
        let (call, Pass { problem, result, readings, phases, .. }) = (job.call, &job.pass);
        // SAFETY: the task has been through every round.
        let sums = unsafe { self.sums[panel * phases.len() + phase].finish() };

        let (channel_stride, mut strides) = split_strides(result.strides);
        let (mut origin, mut shape) = (tile.origin, tile.shape);
        let mut first = channels.start * channel_stride + origin[0] * strides[0];
        for (axis, reading) in (1..).zip(readings) {
            // A late phase may have one position less than the first.
            origin[axis] = phases[phase].first[axis - 1] + origin[axis] * reading.spacing;
            let left = reading.results.saturating_sub(origin[axis]).div_ceil(reading.spacing);
            shape[axis] = shape[axis].min(left);
            first += origin[axis] * strides[axis];
            strides[axis] *= reading.spacing;
        }
        if shape.contains(&0) {
            return;
        }

        let (channel_pitch, pitches) = job.sum_pitches(tile);
        let (rows, pitch, bias) = match job.is_flat {
            true => (channels.len(), channel_pitch, Bias::EachRow(self.bias)),
            false => (tile.shape.iter().product(), job.panel, Bias::EachColumn(self.bias)),
        };
        let bias = if problem.has_bias { bias } else { Bias::None };
        let channel = Dim { len: channels.len(), from: channel_pitch, to: channel_stride };
        // SAFETY: the channels fit a panel, and `shape` keeps to the result.
        unsafe {
            if problem.has_bias {
                call.load_bias(Operand::Bias, channels.start, channels.len(), self.bias);
            }
            let activation = problem.activation;
            call.kernels.finish(&Epilogue { sums, rows, pitch, bias, activation, gate: None });
            let dims = channel.and_box(shape, pitches, strides);
            call.kernels.store(sums, call.at(result.operand, first), &dims);
        }
    }
}
