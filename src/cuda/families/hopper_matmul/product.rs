//! A problem as one product whose factors TMA can read: a linear layer, or some convolutions.

use super::LINE_BYTES;
use crate::cuda::families::epilogue::Epilogue;
use crate::cuda::families::repack::Factor;
use crate::cuda::families::{Target, UNIT_BYTES};
use crate::cuda::program::{Buffer, LaunchBuilder, Program, TensorMap, WindowAxis};
use crate::problem::{
    Axis, ConvLayout, ConvPass, ConvProblem, MatmulProblem, MatrixLayout, Numerics, Operand,
};

/// Drivers up to CUDA 13.1 encode the windows of a smaller tensor wrongly.
const LEAST_WINDOWED_BYTES: usize = 128 << 10;

/// `[rows, depth]` by `[columns, depth]`, once or, when gated, twice.
#[derive(Debug, Clone, Copy)]
pub struct Product {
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
    /// The tensors' bytes that are read.
    pub read_bytes: usize,
    /// Whether the factors are exchanged and the result transposed: see `hopper/matmul_swapped.cuh`.
    pub swapped: bool,
    /// Whose windows or images are read. For a data gradient, the forward pass that it equals.
    conv: Option<ConvProblem>,
    pub name: &'static str,
}

/// Where a factor comes from: see `Form` in `common/types.cuh`.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Matrix(Factor),
    Windows,
    Filters(Factor),
    Images(Operand),
}

impl Product {
    pub fn of_matmul(matmul: &MatmulProblem) -> Self {
        let factors = Factor::of(matmul);
        let [input, weight, up_weight] = factors.each_ref().map(is_transposed);
        let outer = matmul.rows + matmul.products() * matmul.columns;
        let product = Self {
            numerics: matmul.numerics,
            rows: matmul.rows,
            columns: matmul.columns,
            depth: matmul.depth,
            products: matmul.products(),
            epilogue: Epilogue::of_matmul(matmul),
            sources: factors.map(Source::Matrix),
            transposed: [input, weight && up_weight],
            read_bytes: outer * matmul.depth * matmul.numerics.dtype.bytes(),
            swapped: false,
            conv: None,
            name: "hopper_matmul",
        };
        let [input, weight, _] = factors;
        let swaps = matmul.numerics.tf32
            && product.epilogue.is_plain()
            && matmul.columns.is_multiple_of(2)
            && pitch(&weight, false).is_none()
            && pitch(&weight, true).is_some();
        if !swaps {
            return product;
        }
        Self {
            rows: matmul.columns,
            columns: matmul.rows,
            sources: [weight, input, input].map(Source::Matrix),
            transposed: [true, false],
            swapped: true,
            ..product
        }
    }

    /// The product that a convolution is, if its tensors lie so that it is one.
    pub fn of_conv(conv: &ConvProblem) -> Option<Self> {
        if conv.groups > 1 {
            return None;
        }
        let bytes = conv.numerics.dtype.bytes();
        let [input, weight, output] = [
            (Operand::Input, conv.input, conv.input_shape()),
            (Operand::Weight, conv.weight, conv.weight_shape()),
            (Operand::Output, conv.output, conv.output_shape()),
        ]
        .map(|(operand, layout, shape)| {
            let lines = if operand == Operand::Weight {
                shape[0]
            } else {
                shape.iter().product::<usize>() / shape[1]
            };
            let length = shape.iter().product::<usize>() / lines;
            let layout =
                MatrixLayout { outer_stride: length, depth_stride: 1, alignment: layout.alignment };
            Factor {
                buffer: operand.into(),
                numerics: conv.numerics,
                outer: lines,
                depth: length,
                layout,
            }
        });
        let pointwise = conv.axes.iter().all(Axis::is_pointwise);
        let dense_weight = is_channels_last(&conv.weight, conv.weight_shape());
        let channels_last = dense_weight
            && is_channels_last(&conv.input, conv.input_shape())
            && is_channels_last(&conv.output, conv.output_shape());
        let matrix = |factor: Factor, transposed| {
            let factor = if transposed { factor.transposed() } else { factor };
            (pitch(&factor, transposed).is_some() && (bytes == 2 || !transposed))
                .then_some(Source::Matrix(factor))
        };
        let windows = |transposed| match pointwise {
            true => matrix(input, transposed),
            false => has_windows(conv).then_some(Source::Windows),
        };
        let mut seen = *conv;
        let (sizes, sources, transposed) = match conv.pass {
            ConvPass::Forward if channels_last => (
                [output.outer, weight.outer, weight.depth],
                [windows(false)?, matrix(weight, false)?],
                [false; 2],
            ),
            ConvPass::InputGrad if channels_last && pointwise => (
                [input.outer, weight.depth, weight.outer],
                [matrix(output, false)?, matrix(weight, true)?],
                [false, true],
            ),
            ConvPass::InputGrad if channels_last && bytes == 2 => {
                seen = as_forward(conv).filter(has_windows)?;
                let filters = matrix(weight, false).map(|_| Source::Filters(weight))?;
                let aligned = conv.in_channels.is_multiple_of(UNIT_BYTES / bytes);
                (
                    [input.outer, input.depth, conv.taps() * output.depth],
                    [aligned.then_some(Source::Windows)?, filters],
                    [false, true],
                )
            }
            ConvPass::WeightGrad if channels_last => (
                [weight.outer, weight.depth, output.outer],
                [matrix(output, true)?, windows(true)?],
                [true; 2],
            ),
            ConvPass::WeightGrad if dense_weight && pointwise && has_planes(conv) => {
                let sources = [Operand::Output, Operand::Input].map(Source::Images);
                (
                    [weight.outer, weight.depth, conv.batch * padded_pixels(conv)],
                    sources,
                    [false; 2],
                )
            }
            _ => return None,
        };
        let [rows, columns, depth] = sizes;
        let spans =
            [Operand::Input, Operand::Weight, Operand::Output].map(|operand| conv.span(operand));
        (rows.max(columns).max(depth) < 1 << 30).then(|| Self {
            numerics: conv.numerics,
            rows,
            columns,
            depth,
            products: 1,
            epilogue: Epilogue::of_conv(conv),
            sources: [sources[0], sources[1], sources[1]],
            transposed,
            read_bytes: (spans.iter().sum::<usize>() - conv.span(conv.result())) * bytes,
            swapped: false,
            conv: Some(seen),
            name: match conv.pass {
                ConvPass::Forward => "hopper_matmul_conv_forward",
                ConvPass::InputGrad => "hopper_matmul_conv_input_grad",
                ConvPass::WeightGrad => "hopper_matmul_conv_weight_grad",
            },
        })
    }

    /// The elements of one swizzled line.
    pub fn line(&self) -> usize {
        LINE_BYTES / self.numerics.dtype.bytes()
    }

    /// The bytes that are copied first, because TMA cannot read them where they lie.
    pub fn repacked_bytes(&self) -> usize {
        let copied =
            self.sources[..=self.products].iter().enumerate().map(|(i, source)| match source {
                Source::Matrix(factor) if pitch(factor, self.transposed[i.min(1)]).is_none() => {
                    factor.outer * factor.depth
                }
                _ => 0,
            });
        copied.sum::<usize>() * self.numerics.dtype.bytes()
    }

    /// Describes source `index` to TMA, after a copy if it needs one.
    pub fn map(
        &self,
        program: &mut Program,
        index: usize,
        box_outer: usize,
        target: Target,
    ) -> TensorMap {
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
        match (self.sources[index], &self.conv) {
            (Source::Matrix(factor), _) => {
                let factor = if transposed { factor.transposed() } else { factor };
                let (factor, pitch) = match pitch(&factor, false) {
                    Some(pitch) => (factor, pitch),
                    None => {
                        let packed = factor.repacked(program, target);
                        (packed, packed.layout.outer_stride)
                    }
                };
                map(factor.buffer, vec![factor.depth, factor.outer], vec![pitch])
            }
            (Source::Filters(weight), _) => {
                map(weight.buffer, vec![weight.depth, weight.outer], vec![weight.depth])
            }
            (Source::Images(operand), Some(conv)) => {
                let channels =
                    if operand == Operand::Input { conv.in_channels } else { conv.out_channels };
                let pixels = conv.output_pixels();
                let mut map = map(
                    operand.into(),
                    vec![pixels, channels, conv.batch],
                    vec![pixels, pixels * channels],
                );
                map.tile.push(1);
                map
            }
            (Source::Windows, Some(conv)) => {
                let axes = conv.axes[usize::from(!is_volume(conv))..].iter().rev();
                let mut sizes = vec![conv.in_channels];
                sizes.extend(axes.clone().map(|axis| axis.input));
                let strides =
                    (1..=sizes.len()).map(|rank| sizes[..rank].iter().product()).collect();
                sizes.push(conv.batch);
                let operand =
                    if conv.pass == ConvPass::InputGrad { Operand::Output } else { Operand::Input };
                TensorMap {
                    windows: axes.map(window_axis).collect(),
                    ..map(operand.into(), sizes, strides)
                }
            }
            (_, None) => unreachable!("only a convolution has windows or images"),
        }
    }

    /// Adds what `hopper/matmul_load.cuh` needs to find the factors.
    pub fn describe(&self, launch: &mut LaunchBuilder) {
        for (i, name) in ["INPUT", "WEIGHT"].into_iter().enumerate() {
            let form = match self.sources[i] {
                Source::Matrix(_) => "Form::matrix",
                Source::Windows => "Form::windows",
                Source::Filters(_) => "Form::filters",
                Source::Images(_) => "Form::images",
            };
            launch
                .constant(&format!("{name}_FORM"), form)
                .constant(&format!("{name}_TRANSPOSED"), self.transposed[i]);
        }
        match (&self.conv, self.sources) {
            (Some(conv), [Source::Images(_), ..]) => {
                launch.value_divisor("image_pixels", padded_pixels(conv));
            }
            (Some(conv), _) if self.has_windows() => {
                let each = |value: fn(&Axis) -> usize| conv.axes.each_ref().map(value);
                launch
                    .fixed("is_volume", is_volume(conv).into())
                    .fixed("channels", conv.in_channels)
                    .fixed("taps", conv.taps())
                    .divisor_list("outputs", &each(Axis::output))
                    .fixed_list("filter", &each(|axis| axis.filter))
                    .fixed_list("stride", &each(|axis| axis.stride))
                    .fixed_list("padding", &each(|axis| axis.padding))
                    .fixed_list("dilation", &each(|axis| axis.dilation));
            }
            _ => {}
        }
    }

    pub fn has_windows(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Windows))
    }
}

/// Whether `wgmma` should transpose a factor, which it does for 16-bit types only. One that TMA
/// cannot read is then copied in the order that it has.
fn is_transposed(factor: &Factor) -> bool {
    factor.numerics.dtype.bytes() == 2
        && pitch(factor, false).is_none()
        && (pitch(factor, true).is_some() || factor.lies_along_outer())
}

/// The elements between a factor's lines, if TMA can read it that way.
fn pitch(factor: &Factor, transposed: bool) -> Option<usize> {
    let Factor { outer, depth, layout, .. } =
        if transposed { factor.transposed() } else { *factor };
    let unit = UNIT_BYTES / factor.numerics.dtype.bytes();
    let pitch = if outer == 1 { depth.next_multiple_of(unit) } else { layout.outer_stride };
    let aligned = layout.alignment == UNIT_BYTES && pitch.is_multiple_of(unit);
    (layout.depth_stride == 1 && aligned && (depth..1 << 37).contains(&pitch)).then_some(pitch)
}

fn is_dense(layout: &ConvLayout, shape: [usize; 5], innermost_first: [usize; 5]) -> bool {
    let mut stride = 1;
    innermost_first.into_iter().all(|i| {
        stride *= shape[i];
        shape[i] == 1 || layout.strides[i] * shape[i] == stride
    })
}

fn is_channels_last(layout: &ConvLayout, shape: [usize; 5]) -> bool {
    is_dense(layout, shape, [1, 4, 3, 2, 0])
}

/// Whether input and output are dense planes that each start on a unit.
fn has_planes(conv: &ConvProblem) -> bool {
    let tensors = [(conv.input, conv.input_shape()), (conv.output, conv.output_shape())];
    (conv.output_pixels() * conv.numerics.dtype.bytes()).is_multiple_of(UNIT_BYTES)
        && tensors.iter().all(|(layout, shape)| {
            layout.alignment == UNIT_BYTES && is_dense(layout, *shape, [4, 3, 2, 1, 0])
        })
}

/// An image's pixels, in whole stages.
fn padded_pixels(conv: &ConvProblem) -> usize {
    conv.output_pixels().next_multiple_of(LINE_BYTES / conv.numerics.dtype.bytes())
}

/// A stride-1 data gradient as a forward pass over the output's gradient, with the taps reversed.
fn as_forward(conv: &ConvProblem) -> Option<ConvProblem> {
    let mut forward = ConvProblem { in_channels: conv.out_channels, input: conv.output, ..*conv };
    for axis in &mut forward.axes {
        let padding = axis.reach().checked_sub(axis.padding).filter(|_| axis.stride == 1)?;
        *axis = Axis { input: axis.output(), padding, ..*axis };
    }
    Some(forward)
}

fn is_volume(conv: &ConvProblem) -> bool {
    conv.axes[0] != Axis::UNIT
}

fn window_axis(axis: &Axis) -> WindowAxis {
    let padding = axis.padding as isize;
    WindowAxis { lower: -padding, upper: padding - axis.reach() as isize, step: axis.stride }
}

/// Whether the input's windows are within the limits of TMA's im2col mode.
fn has_windows(conv: &ConvProblem) -> bool {
    let bytes = conv.numerics.dtype.bytes();
    let limit = if is_volume(conv) { 16 } else { 128 };
    conv.axes.iter().all(|axis| axis.stride <= 8 && axis.padding < limit && axis.reach() <= limit)
        && conv.input.alignment == UNIT_BYTES
        && (conv.in_channels * bytes).is_multiple_of(LINE_BYTES)
        && (LEAST_WINDOWED_BYTES..1 << 40).contains(&(conv.span(Operand::Input) * bytes))
}
