//! A problem and a GPU to run it on, written as words. `a|b` makes a case for each alternative.
//!
//! | Words | Meaning |
//! |---|---|
//! | `forward`, `input_grad`, `weight_grad`, `linear`, `gated` | The operation. |
//! | `f16`, `bf16`, `tf32`, `f32`, `f64` | The type. |
//! | `batch=`, `groups=`, `in=`, `out=` | A convolution's counts; channels are those of one group. |
//! | `size=9x11`, `filter=`, `stride=`, `pad=`, `dilation=` | Its axes. One number serves them all. |
//! | `rows=`, `columns=`, `depth=` | A product's sizes. |
//! | `pointwise`, `batch=`, `channels=`, `pixels=` | Steps with no product. |
//! | `steps=`, `prologue=` | A fusion that [`steps`](crate::steps) names. |
//! | `rms`, `scaled_rms` | A product normalises its rows first. |
//! | `nchw`, `nhwc` | The order of a convolution's three tensors. |
//! | `input=`, `weight=`, `output=`, `up=` | A tensor's layout: see [`Words::layout`]. |
//! | `bias`, `up_bias`, `residual`, `saves`, `deterministic`, an activation's name | The problem's switches. |
//! | `nan` | Every other image, or row of `x`, is NaN. The rest must stay right. |
//! | `fixed`, `varying` | Whether sizes are constants. |
//! | `sm=90`, `multiprocessors=4` | The GPU to plan for. Few multiprocessors make persistent blocks loop. |

use std::collections::HashMap;

use naiad::backend::Sizes;
use naiad::cuda::program::Gpu;
use naiad::problem::*;

use crate::steps;

pub struct Case {
    pub text: String,
    pub problem: Problem,
    pub sizes: Sizes,
    pub gpu: Gpu,
    pub has_nan: bool,
}

impl Case {
    /// Every combination of the pattern's alternatives.
    pub fn expand(pattern: &str) -> Vec<Self> {
        let mut texts = vec![String::new()];
        for word in pattern.split_whitespace() {
            let (key, values) = word.split_at(word.find('=').map_or(0, |at| at + 1));
            let with_each =
                |text| values.split('|').map(move |value| format!("{text} {key}{value}"));
            texts = texts.into_iter().flat_map(with_each).collect();
        }
        texts.iter().map(|text| Self::parse(text.trim())).collect()
    }

    fn parse(text: &str) -> Self {
        let pairs = text.split_whitespace().map(|word| word.split_once('=').unwrap_or((word, "")));
        let mut words = Words(pairs.collect());
        let problem = words.problem();
        let sizes = words.one_of([("fixed", Sizes::Fixed), ("varying", Sizes::Varying)]);
        let gpu = gpu(words.number("sm", 90) as u32, words.number("multiprocessors", 4));
        let has_nan = words.flag("nan");
        assert!(words.0.is_empty(), "unknown words {:?} in `{text}`", words.0.keys());
        Self { text: text.to_owned(), problem, sizes: sizes.unwrap_or(Sizes::Fixed), gpu, has_nan }
    }
}

pub fn gpu(capability: u32, multiprocessors: usize) -> Gpu {
    let shared_kib = match capability {
        80 => 163,
        90 | 100 => 227,
        _ => 99,
    };
    Gpu { capability, multiprocessors, shared_bytes: shared_kib * 1024 }
}

/// The words that are not used yet, each with what follows its `=`.
struct Words<'a>(HashMap<&'a str, &'a str>);

impl Words<'_> {
    fn flag(&mut self, word: &str) -> bool {
        self.0.remove(word).is_some()
    }

    fn one_of<T, const N: usize>(&mut self, choices: [(&str, T); N]) -> Option<T> {
        choices.into_iter().find(|(word, _)| self.flag(word)).map(|(_, choice)| choice)
    }

    fn numbers(&mut self, key: &str, default: usize) -> Vec<usize> {
        let parse =
            |text: &str| text.parse().unwrap_or_else(|_| panic!("{key}: bad number {text}"));
        self.0.remove(key).map_or(vec![default], |text| text.split('x').map(parse).collect())
    }

    fn number(&mut self, key: &str, default: usize) -> usize {
        self.numbers(key, default)[0]
    }

    fn problem(&mut self) -> Problem {
        use {ConvPass::*, DType::*};
        let tf32 = self.flag("tf32");
        let types = [("f16", Float16), ("bf16", Bfloat16), ("f32", Float32), ("f64", Float64)];
        let dtype = self.one_of(types).unwrap_or(Float32);
        let numerics = Numerics { dtype, tf32, deterministic: self.flag("deterministic") };
        let passes = [("forward", Forward), ("input_grad", InputGrad), ("weight_grad", WeightGrad)];
        match self.one_of(passes) {
            Some(pass) => Problem::Conv(self.conv(pass, numerics)),
            None if self.flag("pointwise") => Problem::Pointwise(self.pointwise(numerics)),
            None => Problem::Matmul(self.matmul(numerics)),
        }
    }

    fn epilogue(&mut self, gated: bool) -> Fusion {
        let activation = Activation::EVERY.iter().find(|activation| self.flag(activation.name()));
        let layer = LayerSteps {
            activation: activation.copied().unwrap_or_default(),
            gated,
            has_residual: self.flag("residual"),
            saves_products: self.flag("saves"),
        };
        self.0.remove("steps").map_or(layer.into(), steps::named)
    }

    fn conv(&mut self, pass: ConvPass, numerics: Numerics) -> ConvProblem {
        let lists = [("size", 1), ("filter", 1), ("stride", 1), ("pad", 0), ("dilation", 1)]
            .map(|(key, default)| self.numbers(key, default));
        let mut axes = [Axis::UNIT; 3];
        for (i, axis) in axes[3 - lists[0].len()..].iter_mut().enumerate() {
            let [input, filter, stride, padding, dilation] =
                lists.each_ref().map(|list| list[i % list.len()]);
            *axis = Axis { input, filter, stride, padding, dilation };
        }
        let is_forward = pass == ConvPass::Forward;
        let has_epilogue =
            is_forward || (pass == ConvPass::InputGrad && self.0.contains_key("steps"));
        let epilogue = self.epilogue(false);
        let unset = ConvLayout { strides: [0; 5], alignment: 0 };
        let mut conv = ConvProblem {
            pass,
            numerics,
            batch: self.number("batch", 1),
            groups: self.number("groups", 1),
            in_channels: self.number("in", 1),
            out_channels: self.number("out", 1),
            axes,
            has_bias: self.flag("bias") && is_forward,
            prologue: self.0.remove("prologue").map(steps::named).unwrap_or_default(),
            epilogue: if has_epilogue { epilogue } else { Fusion::default() },
            input: unset,
            weight: unset,
            output: unset,
        };
        let order = self.one_of([("nchw", "first"), ("nhwc", "last")]).unwrap_or("first");
        [conv.input, conv.weight, conv.output] = [
            ("input", Operand::Input, conv.input_shape()),
            ("weight", Operand::Weight, conv.weight_shape()),
            ("output", Operand::Output, conv.output_shape()),
        ]
        .map(|(key, operand, shape)| {
            self.layout(key, order, shape, numerics.dtype, operand != conv.result())
        });
        conv
    }

    fn matmul(&mut self, numerics: Numerics) -> MatmulProblem {
        let gated = self.one_of([("linear", false), ("gated", true)]).expect("an operation");
        let [rows, columns, depth] = ["rows", "columns", "depth"].map(|key| self.number(key, 1));
        let weight_words = self.0.get("weight").copied().unwrap_or("first");
        self.0.entry("up").or_insert(weight_words);
        let [input, weight, up] =
            [("input", rows), ("weight", columns), ("up", columns)].map(|(key, outer)| {
                let ConvLayout { strides, alignment } =
                    self.layout(key, "first", [outer, 1, 1, 1, depth], numerics.dtype, true);
                MatrixLayout { outer_stride: strides[0], depth_stride: strides[4], alignment }
            });
        MatmulProblem {
            numerics,
            rows,
            columns,
            depth,
            input,
            weight,
            up_weight: gated.then_some(up),
            has_bias: self.flag("bias"),
            has_up_bias: self.flag("up_bias") && gated,
            epilogue: self.epilogue(gated),
            row_norm: (self.one_of([("rms", false), ("scaled_rms", true)]))
                .map(|has_scale| RowNorm { epsilon_bits: 0.01f32.to_bits(), has_scale }),
        }
    }

    fn pointwise(&mut self, numerics: Numerics) -> PointwiseProblem {
        let [images, channels, pixels] =
            ["batch", "channels", "pixels"].map(|it| self.number(it, 1));
        let channels_last = self.one_of([("nchw", false), ("nhwc", true)]).unwrap_or(true);
        let shape = DenseShape { images, channels, pixels, channels_last };
        PointwiseProblem { numerics, shape, fusion: self.epilogue(false), in_place: false }
    }

    /// Reads a list with commas. Orders: channels `first` or `last`, or `transposed` (CRSK).
    /// Tensors that are read may also be `shifted` by one element, `padded` at the end of each row,
    /// `stepped` by two, `broadcast`, or so `far` apart that offsets pass 2^31.
    fn layout(
        &mut self,
        key: &str,
        default_order: &str,
        shape: [usize; 5],
        dtype: DType,
        is_read: bool,
    ) -> ConvLayout {
        let mut order = [0, 1, 2, 3, 4];
        let (mut alignment, mut stride, mut gap, mut far) = (MAX_ALIGNMENT, 1, 0, false);
        for word in [default_order].into_iter().chain(self.0.remove(key).unwrap_or("").split(',')) {
            match word {
                "first" => order = [0, 1, 2, 3, 4],
                "last" => order = [0, 2, 3, 4, 1],
                "transposed" => order = [1, 2, 3, 4, 0],
                "shifted" if is_read => alignment = dtype.bytes(),
                "padded" if is_read => gap = 8,
                "stepped" if is_read => stride = 2,
                "broadcast" if is_read => stride = 0,
                "far" if is_read => far = true,
                "" | "shifted" | "padded" | "stepped" | "broadcast" | "far" => {}
                _ => panic!("{key}: unknown layout {word}"),
            }
        }
        let mut strides = [0; 5];
        for dimension in order.into_iter().rev().filter(|&dimension| shape[dimension] > 1) {
            strides[dimension] = stride;
            stride *= shape[dimension] + std::mem::take(&mut gap);
        }
        if far && shape[0] > 1 {
            strides[0] += (1usize << 31).div_ceil(shape[0] - 1).next_multiple_of(64);
        }
        ConvLayout { strides, alignment }
    }
}
