//! A fusion with no product: one pass over memory, on `pointwise/pointwise.cu`.
//!
//! Every size is a run-time value, since the kernel waits on memory and not on arithmetic.

use serde::{Deserialize, Serialize};

use super::common::fusion::{ChannelSums, Demands, Returned, StepsCode};
use super::common::{
    Claim, Family, Offer, Sources, Target, common_power_of_two, embed, unit_elements,
};
use crate::cuda::program::{Buffer, Grid, Program};
use crate::error::require;
use crate::problem::{DenseShape, Extent, Fusion, Numerics, Operand, PointwiseProblem, Problem};
use crate::{Error, Result};

const THREADS: usize = 256;
/// What a thread keeps in flight.
const LOADED_BYTES: usize = 128;
/// The registers that a thread may spend on its channels' terms and sums.
const MOST_HELD: usize = 96;
/// The pixels from which few enough lie outside a plane's whole runs to be taken one by one.
const LONG_PLANE: usize = 256;

/// The one configuration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Untiled {}

impl Family for Untiled {
    const SOURCES: Sources = embed!["pointwise/pointwise.cu"];

    fn offer(problem: &Problem, _: Target) -> Offer<Self> {
        match problem {
            Problem::Pointwise(_) => Offer { claim: Claim::Leads, ranked: vec![(Self {}, 0.0)] },
            _ => Offer::NONE,
        }
    }

    fn program(&self, problem: &Problem, target: Target) -> Result<Program> {
        let Problem::Pointwise(pointwise) = problem else {
            return Err(Error::Inapplicable("the family is for another operator"));
        };
        let PointwiseProblem { numerics, shape, ref fusion, .. } = *pointwise;
        let (value, result) =
            (pointwise.value().into(), fusion.returned().map(|_| Operand::Output.into()));
        let mut program = Program::default();
        MemoryPass { fusion, numerics, shape, value, result, side: Operand::Epilogue }
            .append(&mut program, target)?;
        Ok(program)
    }
}

/// Steps from one buffer to another, which may be the same.
pub struct MemoryPass<'a> {
    pub fusion: &'a Fusion,
    pub numerics: Numerics,
    pub shape: DenseShape,
    pub value: Buffer,
    pub result: Option<Buffer>,
    pub side: fn(u8) -> Operand,
}

/// How a pass is spread over threads and blocks, in the kernel's words.
struct Spread {
    planar: bool,
    vector: usize,
    unroll: usize,
    resident_blocks: usize,
    shared_bytes: usize,
    lanes: usize,
    channel_tiles: usize,
}

impl Spread {
    fn new(&MemoryPass { fusion, numerics, shape, .. }: &MemoryPass) -> Self {
        let demands = Demands::of(fusion, numerics.dtype);
        let planar = !shape.channels_last && shape.pixels > 1;
        let term_bytes = demands.terms * numerics.dtype.bytes().max(4);
        let total_bytes = demands.sums * ChannelSums::dtype(numerics).bytes();
        let held = (term_bytes + total_bytes) / 4;
        let affordable = if planar { MOST_HELD } else { (MOST_HELD / held.max(1)).max(1) };
        let widest = unit_elements(numerics).min(1 << affordable.ilog2());
        let vector = match planar {
            true if shape.pixels >= LONG_PLANE => widest,
            true => common_power_of_two(widest, [shape.pixels]),
            false => common_power_of_two(widest, [shape.channels]),
        };
        let owned = if planar { 1 } else { vector };

        let value_bytes = usize::from(fusion.reads_value()) * numerics.dtype.bytes();
        let run_words = (vector * (value_bytes + demands.loaded_bytes)).div_ceil(4).max(1);
        // A pass that only adds has no addresses to keep, and its registers go to further loads.
        let only_adds = fusion.returned().is_none()
            && demands.stored_bytes + demands.loaded_bytes + demands.terms == 0;
        let (most_unrolled, others) = if only_adds { (8, 24) } else { (4, 40) };
        let unroll = (LOADED_BYTES / 4 / run_words).clamp(1, most_unrolled);
        let registers =
            others + owned * held + unroll * (run_words + 1) + vector * demands.stored_bytes / 2;
        // A thread computes the terms of each of a block's channels.
        let runs = shape.channels / owned;
        let lanes = match runs.div_ceil(THREADS / owned) {
            _ if planar => 1,
            1 => runs,
            tiles => runs.div_ceil(tiles).next_multiple_of(2),
        };
        Self {
            planar,
            vector,
            unroll,
            resident_blocks: (256 / registers.next_multiple_of(8)).clamp(1, 4),
            shared_bytes: THREADS * term_bytes.max(owned * total_bytes),
            lanes,
            channel_tiles: runs.div_ceil(lanes),
        }
    }
}

impl MemoryPass<'_> {
    /// Appends its launch, and the one that finishes its sums.
    pub fn append(&self, program: &mut Program, target: Target) -> Result<()> {
        let &Self { fusion, numerics, shape, result, side, .. } = self;
        let spread = Spread::new(self);
        let plane_runs = if spread.planar { shape.pixels / spread.vector } else { shape.pixels };
        let segments = if fusion.has_extent(Extent::Image) { shape.images } else { 1 };
        let segment_rows = shape.images / segments * plane_runs;
        let slices = THREADS / spread.lanes;
        let set_rows = slices * spread.unroll;
        let (sets, columns) = (segment_rows.div_ceil(set_rows), segments * spread.channel_tiles);
        let wave = target.gpu.multiprocessors * spread.resident_blocks;
        // Sums want few parts, so one wave goes through the rows side by side. Otherwise short
        // blocks share the work out best.
        let (parts, rounds, [part_step, round_step]) = if fusion.has_sums() {
            let rounds = sets.div_ceil((wave / columns).max(1));
            (sets.div_ceil(rounds), rounds, [1, sets.div_ceil(rounds)])
        } else {
            let rounds = (sets * columns / (4 * wave)).clamp(1, 4);
            (sets.div_ceil(rounds), rounds, [rounds, 1])
        };
        require(parts * columns < 1 << 31, "the grid is too large")?;

        let sums =
            ChannelSums::reserve(program, fusion, numerics, [segments, parts, shape.channels]);
        let spans = shape.footprints(fusion, numerics.dtype, side).map(|tensor| tensor.span);
        let largest = spans.fold(shape.elements().max(sums.elements()), usize::max);
        let mut launch = target.launch("pointwise", "pointwise/pointwise.cu", numerics, largest);
        let result = result.map_or(Returned::Nowhere, Returned::To);
        StepsCode { fusion, dtype: numerics.dtype, result, side, period: shape.period() }
            .describe(&mut launch, "Epilogue");
        sums.describe(&mut launch);
        launch
            .constant("READS_VALUE", fusion.reads_value())
            .constant("PLANAR", spread.planar)
            .constant("RAGGED", spread.planar && !shape.pixels.is_multiple_of(spread.vector))
            .value("pixels", shape.pixels)
            .value("segment_images", shape.images / segments)
            .constant("VECTOR", spread.vector)
            .constant("UNROLL", spread.unroll)
            .constant("RESIDENT_BLOCKS", spread.resident_blocks)
            .pointer("value", "const Element", self.value)
            .value("channels", shape.channels)
            .value("segment_rows", segment_rows)
            .value("slices", slices)
            .value("part_step", part_step * set_rows)
            .value("rounds", rounds)
            .value("round_step", round_step * set_rows)
            .value_divisor("plane_runs", plane_runs)
            .value_divisor("lanes", spread.lanes)
            .value_divisor("channel_tiles", spread.channel_tiles)
            .value_divisor("parts", parts);
        program.launches.push(launch.finish(Grid::new(
            parts * columns,
            THREADS,
            spread.shared_bytes,
        )));
        sums.finish(program, target);
        Ok(())
    }
}
