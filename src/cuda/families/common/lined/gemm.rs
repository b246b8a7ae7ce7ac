//! The product itself: its sizes, where its factors come from, and the copies around it.

use super::finish_filters::SumsByTaps;
use super::phases::Phases;
use super::reader::Reader;
use super::windows::Windows;
use crate::Result;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::fusion::{Epilogue, Partials};
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::split_k::{Split, fewest_splits};
use crate::cuda::families::common::{Target, UNIT_BYTES};
use crate::cuda::program::{Buffer, LaunchBuilder, Program};
use crate::problem::Numerics;

/// `[rows, depth]` by `[columns, depth]`, once or, when gated, twice.
#[derive(Debug, Clone)]
pub struct LinedGemm {
    pub numerics: Numerics,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// 2 when gated.
    pub products: usize,
    pub epilogue: Epilogue,
    /// The input and the two weights.
    pub sources: [Source; 3],
    /// For the input and the weights: whether the outer index, not the depth, is adjacent.
    pub transposed: [bool; 2],
    /// Whether the factors are exchanged and the result transposed: see `hopper_matmul/swapped.cuh`.
    pub swapped: bool,
    pub copies: Copies,
    /// Of a data gradient, unless it is a product of matrices.
    pub phases: Option<Phases>,
    /// Of a weight gradient whose sums still have to be put in PyTorch's order.
    pub by_taps: Option<SumsByTaps>,
    /// Of the tensors' bytes, those that a stride skips.
    pub skipped_bytes: usize,
    /// Ends its kernel's name.
    pub suffix: &'static str,
}

/// Where a factor comes from: see `Form` in `common/types.cuh`.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Matrix(Factor),
    Windows(Windows),
    /// `[filter, (tap, channel)]`, and the elements from one tap to the next.
    Filters(Factor, usize),
    /// The depth runs through the pixels of one image after another.
    Images(Images),
    /// The columns do, and the result is planes of the rows.
    Planes(Images),
}

/// Dense planes `[batch, channels, pixels]` that each start on a unit.
#[derive(Debug, Clone, Copy)]
pub struct Images {
    pub buffer: Buffer,
    pub batch: usize,
    pub channels: usize,
    pub pixels: usize,
    /// What one image takes of the product, which is whole lines.
    pub padded_pixels: usize,
}

/// One factor, as it is read.
#[derive(Debug, Clone, Copy)]
pub struct GemmSide {
    pub source: Source,
    pub transposed: bool,
    pub outer: usize,
}

impl GemmSide {
    pub fn of(factor: Factor, transposed: bool) -> Self {
        Self { source: Source::Matrix(factor), transposed, outer: factor.outer }
    }

    /// In place if it can be read so, and else from a copy.
    pub fn read(factor: &Factor, transposed: bool, reader: Reader, copies: &mut Copies) -> Self {
        match transposed {
            _ if reader.reads(factor, transposed) => Self::of(*factor, transposed),
            true => Self::of(copies.align(&factor.transposed()).transposed(), true),
            false => Self::of(copies.align(factor), false),
        }
    }

    pub fn of_planes(planes: Images) -> Self {
        let outer = planes.batch * planes.padded_pixels;
        Self { source: Source::Planes(planes), transposed: true, outer }
    }

    pub fn of_images(images: Images) -> Self {
        Self { source: Source::Images(images), transposed: false, outer: images.channels }
    }

    /// With a line for each window.
    pub fn of_windows(windows: Windows) -> Self {
        Self { source: Source::Windows(windows), transposed: false, outer: windows.count() }
    }
}

impl LinedGemm {
    /// Of an input and one or two weights. A weight that cannot be transposed is swapped with the input.
    pub(super) fn new(
        reader: Reader,
        numerics: Numerics,
        sides: &[GemmSide],
        depth: usize,
        epilogue: Epilogue,
        copies: Copies,
    ) -> Self {
        let swapped = sides[1].transposed && !reader.transposes(numerics);
        let [first, second, third] =
            if swapped { [1, 0, 0] } else { [0, 1, sides.len() - 1] }.map(|i| sides[i]);
        Self {
            numerics,
            rows: first.outer,
            columns: second.outer,
            depth,
            products: sides.len() - 1,
            epilogue: epilogue.beside(copies.bytes()),
            sources: [first.source, second.source, third.source],
            transposed: [first.transposed, second.transposed],
            swapped,
            copies,
            phases: None,
            by_taps: None,
            skipped_bytes: 0,
            suffix: "",
        }
    }

    /// Of an input and one or two weights, which are copied if they cannot be read in place.
    pub(super) fn of_factors(reader: Reader, factors: &[Factor], epilogue: Epilogue) -> Self {
        let [input, weight] = [factors[0], factors[1]];
        let numerics = input.numerics;
        let swaps = !reader.transposes(numerics)
            && epilogue.is_plain()
            && weight.outer.is_multiple_of(2)
            && !reader.reads(&weight, false)
            && reader.reads(&weight, true);
        let is_transposed = |factor| is_transposed(factor, reader);
        let transposed = [is_transposed(&input), swaps || factors[1..].iter().all(is_transposed)];
        let mut copies = Copies::default();
        let side = |(i, factor): (usize, &Factor)| {
            GemmSide::read(factor, transposed[i.min(1)], reader, &mut copies)
        };
        let sides: Vec<_> = factors.iter().enumerate().map(side).collect();
        Self::new(reader, numerics, &sides, input.depth, epilogue, copies)
    }

    /// The runs of rows that each start a tile.
    pub fn images(&self) -> usize {
        if self.swapped { 1 } else { self.epilogue.images }
    }

    pub fn phase_count(&self) -> usize {
        self.phases.as_ref().map_or(1, Phases::count)
    }

    /// Its `steps` in about `wanted` splits, or in as many as keep it accurate. Phases are not split.
    pub fn split(&self, steps: usize, wanted: usize) -> Split {
        let fewest = fewest_splits(self.numerics, self.depth).min(self.epilogue.most_splits());
        Split::new(steps, if self.phase_count() > 1 { 1 } else { wanted.max(fewest) })
    }

    /// Starts a program with the copies and with room for `splits` splits. The epilogue is the kernel's.
    pub fn begin(
        &self,
        splits: usize,
        target: Target,
    ) -> Result<(Program, Epilogue, Option<Partials>)> {
        let (mut program, mut epilogue) = (self.copies.begin(target), self.epilogue);
        let partials = epilogue.reserve(&mut program, splits)?;
        if self.by_taps.is_some() && partials.is_none() {
            epilogue =
                epilogue.diverted(program.reserve(epilogue.result_bytes()), epilogue.elements);
        }
        Ok((program, epilogue, partials))
    }

    /// Appends the launches that add the splits and put the result in its order.
    pub fn end(
        &self,
        program: &mut Program,
        epilogue: &Epilogue,
        partials: Option<Partials>,
        target: Target,
    ) {
        match self.by_taps {
            Some(sums) => {
                let splits = partials.map_or(1, |partials| partials.splits);
                program.launches.push(sums.finish(epilogue.sums_at(partials), splits, target));
            }
            None => epilogue.finish(program, partials, target),
        }
        self.copies.end(program, target);
    }

    /// Roughly the time of the launches that [`Self::begin`] and [`Self::end`] add.
    pub fn other_cycles(&self, splits: usize, target: Target) -> f64 {
        self.copies.cycles(target)
            + self.by_taps.filter(|_| splits == 1).map_or(0.0, |sums| sums.unsplit_cycles(target))
            + target.adding_cycles(splits, self.epilogue.sums())
    }

    /// Adds its sizes, and the forms of its factors.
    pub fn describe(&self, launch: &mut LaunchBuilder) {
        launch
            .value("rows", self.rows)
            .value("columns", self.columns)
            .value("depth", self.depth)
            .constant("PHASES", self.phase_count());
        let mut images = None;
        for (i, name) in ["INPUT", "WEIGHT"].into_iter().enumerate() {
            let form = match self.sources[i] {
                Source::Matrix(_) => "Form::matrix",
                Source::Filters(_, tap_pitch) => {
                    launch.value("tap_pitch", tap_pitch);
                    "Form::filters"
                }
                Source::Windows(windows) => {
                    windows.describe(launch);
                    if let Some(phases) = &self.phases {
                        phases.describe(launch, windows.padded_channels);
                    }
                    "Form::windows"
                }
                Source::Images(own) => {
                    images = Some(own);
                    "Form::images"
                }
                Source::Planes(own) => {
                    images = Some(own);
                    "Form::planes"
                }
            };
            launch
                .constant(&format!("{name}_FORM"), form)
                .constant(&format!("{name}_TRANSPOSED"), self.transposed[i]);
        }
        if let Some(Images { pixels, padded_pixels, .. }) = images {
            launch
                .value_divisor("image_pixels", padded_pixels)
                .value("image_padding", padded_pixels - pixels);
        }
    }

    /// Whether each row of the result starts on a unit.
    pub fn has_aligned_rows(&self) -> bool {
        (self.columns * self.numerics.dtype.bytes()).is_multiple_of(UNIT_BYTES)
    }

    pub fn planes(&self) -> Option<Images> {
        if let Source::Planes(planes) = self.sources[1] { Some(planes) } else { None }
    }

    pub fn windows(&self) -> Option<Windows> {
        self.sources.iter().find_map(|source| match *source {
            Source::Windows(windows) => Some(windows),
            _ => None,
        })
    }
}

/// Whether a factor's lines should run along its outer index. One that cannot be read in place is
/// copied in the order that it has.
pub(super) fn is_transposed(factor: &Factor, reader: Reader) -> bool {
    reader.transposes(factor.numerics)
        && !reader.reads(factor, false)
        && (reader.reads(factor, true) || factor.lies_along_outer())
}
