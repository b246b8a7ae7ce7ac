//! A problem as one product whose factors TMA can read, in place or after copies.

use super::finish_filters::SumsByTaps;
use super::phases::Phases;
use super::windows::Windows;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::hopper::line_elements;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::{UNIT_BYTES, common_power_of_two};
use crate::cuda::program::{Buffer, LaunchBuilder, TensorMap};
use crate::problem::{MatmulProblem, Numerics};

/// `[rows, depth]` by `[columns, depth]`, once or, when gated, twice.
#[derive(Debug, Clone)]
pub struct TmaGemm {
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
    pub name: &'static str,
}

/// Where a factor comes from: see `Form` in `common/types.cuh`.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Matrix(Factor),
    Windows(Windows),
    /// `[filter, (tap, channel)]`, and the elements from one tap to the next.
    Filters(Factor, usize),
    Images(Images),
}

/// Dense planes `[batch, channels, pixels]` that each start on a unit. The depth runs through the
/// pixels of one image after another.
#[derive(Debug, Clone, Copy)]
pub struct Images {
    pub buffer: Buffer,
    pub batch: usize,
    pub channels: usize,
    pub pixels: usize,
    /// The depth of one image, which is whole stages.
    pub padded_pixels: usize,
}

/// One factor, as TMA reads it.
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

    pub fn of_images(images: Images) -> Self {
        Self { source: Source::Images(images), transposed: false, outer: images.channels }
    }

    /// With a line for each window.
    pub fn of_windows(windows: Windows) -> Self {
        Self { source: Source::Windows(windows), transposed: false, outer: windows.count() }
    }
}

impl TmaGemm {
    /// Of an input and one or two weights. A transposed TF32 weight is swapped with the input.
    pub fn new(
        numerics: Numerics,
        sides: &[GemmSide],
        depth: usize,
        epilogue: Epilogue,
        copies: Copies,
    ) -> Self {
        let swapped = numerics.tf32 && sides[1].transposed;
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
            name: "hopper_matmul",
        }
    }

    pub fn of_matmul(matmul: &MatmulProblem) -> Self {
        let factors = Factor::of(matmul);
        Self::of_factors(&factors[..=matmul.products()], Epilogue::of_matmul(matmul))
    }

    /// Of an input and one or two weights, which are copied if TMA cannot read them.
    pub fn of_factors(factors: &[Factor], epilogue: Epilogue) -> Self {
        let [input, weight] = [factors[0], factors[1]];
        let numerics = input.numerics;
        let swaps = numerics.tf32
            && epilogue.is_plain()
            && weight.outer.is_multiple_of(2)
            && !is_readable(&weight, false)
            && is_readable(&weight, true);
        let transposed = [is_transposed(&input), swaps || factors[1..].iter().all(is_transposed)];
        let mut copies = Copies::default();
        let side = |(i, factor): (usize, &Factor)| match transposed[i.min(1)] {
            transposed if is_readable(factor, transposed) => GemmSide::of(*factor, transposed),
            true => GemmSide::of(copies.align(&factor.transposed()).transposed(), true),
            false => GemmSide::of(copies.align(factor), false),
        };
        let sides: Vec<_> = factors.iter().enumerate().map(side).collect();
        Self::new(numerics, &sides, input.depth, epilogue, copies)
    }

    /// The runs of rows that each start a tile.
    pub fn images(&self) -> usize {
        if self.swapped { 1 } else { self.epilogue.images }
    }

    pub fn phase_count(&self) -> usize {
        self.phases.as_ref().map_or(1, Phases::count)
    }

    /// The elements of one swizzled line.
    pub fn line(&self) -> usize {
        line_elements(self.numerics)
    }

    /// Describes source `index` to TMA.
    pub fn map(&self, index: usize, box_outer: usize) -> TensorMap {
        let bytes = self.numerics.dtype.bytes();
        let transposed = self.transposed[index.min(1)];
        let line = self.line();
        let map = |buffer: Buffer, sizes, strides: Vec<usize>| TensorMap {
            buffer,
            dtype: self.numerics.dtype,
            rounds_to_tf32: self.numerics.tf32,
            sizes,
            strides: strides.into_iter().map(|stride| stride * bytes).collect(),
            tile: vec![line, if transposed { line } else { box_outer }],
            windows: Vec::new(),
        };
        match self.sources[index] {
            Source::Matrix(factor) => {
                let factor = if transposed { factor.transposed() } else { factor };
                map(factor.buffer, vec![factor.depth, factor.outer], vec![pitch(&factor)])
            }
            Source::Filters(weight, _) => {
                map(weight.buffer, vec![weight.depth, weight.outer], vec![pitch(&weight)])
            }
            Source::Images(Images { buffer, batch, channels, pixels, .. }) => {
                let strides = vec![pixels, pixels * channels];
                let mut map = map(buffer, vec![pixels, channels, batch], strides);
                map.tile.push(1);
                map
            }
            Source::Windows(windows) => {
                let tiled = map(windows.buffer, windows.sizes(), windows.strides());
                TensorMap { windows: windows.corners(), ..tiled }
            }
        }
    }

    /// Adds what `hopper_matmul/load.cuh` needs to find the factors.
    pub fn describe(&self, launch: &mut LaunchBuilder) {
        launch.constant("PHASES", self.phase_count());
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
                        phases.describe(launch, windows.padded_channels());
                    }
                    "Form::windows"
                }
                Source::Images(own) => {
                    images = Some(own);
                    "Form::images"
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

    /// The bytes, up to a line, on which the lines of source `index` start in tiles of `outer` indices.
    pub fn line_alignment(&self, index: usize, outer: usize) -> usize {
        let pitch = match self.sources[index] {
            Source::Matrix(factor) if self.transposed[index] => pitch(&factor.transposed()),
            Source::Matrix(factor) => pitch(&factor),
            Source::Windows(windows) => windows.pitch,
            Source::Filters(_, tap_pitch) => tap_pitch,
            Source::Images(images) => images.pixels,
        };
        let has_tiles_across = self.transposed[index] && outer < [self.rows, self.columns][index];
        let step = if has_tiles_across { outer } else { 0 };
        common_power_of_two(self.line(), [pitch, step]) * self.numerics.dtype.bytes()
    }

    /// What is read of source `index`.
    pub fn bytes(&self, index: usize) -> usize {
        let elements = match self.sources[index] {
            Source::Windows(windows) => windows.sizes().iter().product(),
            _ => usize::MAX,
        };
        elements.min([self.rows, self.columns * self.products][index] * self.depth)
            * self.numerics.dtype.bytes()
    }

    /// Of a stage's `lines` of source `index`, how many end out of bounds, in the mean.
    pub fn ragged_lines(&self, index: usize, lines: usize) -> f64 {
        let length = match self.sources[index] {
            Source::Windows(windows) => windows.channels,
            Source::Images(images) => images.pixels,
            _ if self.transposed[index] => [self.rows, self.columns][index],
            _ => self.depth,
        };
        let is_ragged = !length.is_multiple_of(self.line());
        f64::from(is_ragged) * lines as f64 / length.div_ceil(self.line()) as f64
    }

    /// How many of them lie wholly past the end of the depth, in the mean.
    pub fn absent_lines(&self, index: usize, lines: usize) -> f64 {
        let depth = match self.sources[index] {
            Source::Filters(weight, _) => weight.outer,
            _ => self.depth,
        };
        let absent = 1.0 - depth as f64 / depth.next_multiple_of(self.line()) as f64;
        f64::from(self.transposed[index]) * lines.next_multiple_of(self.line()) as f64 * absent
    }

    /// Whether each row of the result starts on a unit.
    pub fn has_aligned_rows(&self) -> bool {
        (self.columns * self.numerics.dtype.bytes()).is_multiple_of(UNIT_BYTES)
    }

    pub fn has_windows(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Windows(_)))
    }
}

/// Whether `wgmma` should transpose a factor, which it does for 16-bit types only. One that TMA
/// cannot read is then copied in the order that it has.
fn is_transposed(factor: &Factor) -> bool {
    factor.numerics.dtype.bytes() == 2
        && !is_readable(factor, false)
        && (is_readable(factor, true) || factor.lies_along_outer())
}

/// Whether TMA can read a factor in lines along its depth or, if `transposed`, its outer index.
pub fn is_readable(factor: &Factor, transposed: bool) -> bool {
    let factor = if transposed { factor.transposed() } else { *factor };
    let pitch = pitch(&factor);
    factor.layout.depth_stride == 1
        && factor.layout.alignment == UNIT_BYTES
        && (factor.depth..1 << 37).contains(&pitch)
        && (pitch * factor.numerics.dtype.bytes()).is_multiple_of(UNIT_BYTES)
}

/// The elements between a factor's lines.
fn pitch(factor: &Factor) -> usize {
    let unit = UNIT_BYTES / factor.numerics.dtype.bytes();
    if factor.outer == 1 { factor.depth.next_multiple_of(unit) } else { factor.layout.outer_stride }
}
