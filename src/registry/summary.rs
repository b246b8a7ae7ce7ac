//! A problem in one short line, for logs and lists.

use crate::problem::{
    Activation, Axis, ConvPass, ConvProblem, DType, DenseShape, LayerSteps, MatmulProblem, Problem,
};

pub fn summary(problem: &Problem) -> String {
    let (mut words, has_bias) = match problem {
        Problem::Conv(conv) => (conv_words(conv), conv.has_bias),
        Problem::Matmul(matmul) => (matmul_words(matmul), matmul.has_bias),
        _ => {
            let sizes = |it: DenseShape| format!("{}x{}x{}", it.images, it.channels, it.pixels);
            (
                ["pointwise".into()].into_iter().chain(problem.result_shape().map(sizes)).collect(),
                false,
            )
        }
    };
    let (epilogue, layer) = (problem.epilogue(), LayerSteps::of(&problem.epilogue()));
    words.extend(layer.is_some_and(|layer| layer.saves_products).then(|| "saving".into()));
    let numerics = problem.numerics();
    let dtype = match numerics.dtype {
        DType::Float32 if numerics.tf32 => "tf32",
        DType::Float16 => "fp16",
        DType::Bfloat16 => "bf16",
        DType::Float32 => "fp32",
        DType::Float64 => "fp64",
    };
    words.insert(1, dtype.into());
    words.extend(has_bias.then(|| "bias".into()));
    match layer {
        Some(LayerSteps { activation, has_residual, .. }) => {
            words.extend(has_residual.then(|| "residual".into()));
            words.extend((activation != Activation::Identity).then(|| activation.name().into()));
        }
        None => words.push(format!("epilogue={epilogue:?}")),
    }
    words.extend(numerics.deterministic.then(|| "deterministic".into()));
    words.join(" ")
}

fn conv_words(conv: &ConvProblem) -> Vec<String> {
    let axes = &conv.axes[usize::from(conv.axes[0] == Axis::UNIT)..];
    let each = |field: fn(&Axis) -> usize| {
        axes.iter().map(|axis| field(axis).to_string()).collect::<Vec<_>>().join("x")
    };
    let unusual = |name: &str, field: fn(&Axis) -> usize| {
        let is_unusual = axes.iter().any(|axis| field(axis) != field(&Axis::UNIT));
        is_unusual.then(|| format!("{name}={}", each(field)))
    };
    let pass = match conv.pass {
        ConvPass::Forward => "conv",
        ConvPass::InputGrad => "conv_input_grad",
        ConvPass::WeightGrad => "conv_weight_grad",
    };
    let [batch, channels, ..] = conv.input_shape();
    let mut words = vec![
        pass.into(),
        format!("B={batch} C={channels} K={}", conv.groups * conv.out_channels),
        format!("image={} filter={}", each(|axis| axis.input), each(|axis| axis.filter)),
    ];
    words.extend(unusual("stride", |axis| axis.stride));
    words.extend(unusual("pad", |axis| axis.padding));
    words.extend(unusual("dilation", |axis| axis.dilation));
    words.extend((conv.groups > 1).then(|| format!("groups={}", conv.groups)));
    let is_channels_last = conv.input.strides[1] == 1 && conv.input_pixels() > 1;
    words.extend(is_channels_last.then(|| "channels_last".into()));
    words.extend((!conv.prologue.is_plain()).then(|| format!("prologue={:?}", conv.prologue)));
    words
}

fn matmul_words(matmul: &MatmulProblem) -> Vec<String> {
    let MatmulProblem { rows, columns, depth, .. } = matmul;
    let name = if matmul.up_weight.is_some() { "gated_proj" } else { "linear" };
    let mut words = vec![name.into(), format!("M={rows} N={columns} K={depth}")];
    words.extend((matmul.input.depth_stride > 1).then(|| "x_transposed".into()));
    words.extend((matmul.weight.depth_stride > 1).then(|| "weight_transposed".into()));
    words.extend(matmul.row_norm.map(|_| "rms_norm".into()));
    words
}
