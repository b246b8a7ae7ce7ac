//! A problem's random arguments and right results, and the judgement of what a kernel wrote.

use std::fmt::Write;

use naiad::problem::*;

use crate::Outcome;
use crate::case::Case;
use crate::reference::{convolve, product};
use crate::steps::Application;
use crate::tensor::{Tensor, rounded};

/// The norm of fewer errors than this is left to chance, so only each one's own limit applies.
const FEWEST_FOR_A_NORM: usize = 256;

/// Arguments are scaled so that a whole sum is near 1.
pub struct Fixture {
    numerics: Numerics,
    has_nan: bool,
    /// Whether the sums are to be exact, because the steps round them.
    is_coarse: bool,
    pub arguments: Vec<Tensor>,
    pub results: Vec<Tensor>,
}

impl Fixture {
    pub fn new(&Case { ref problem, has_nan, .. }: &Case) -> Self {
        let (numerics, is_coarse) = (problem.numerics(), problem.epilogue().rounds_first());
        let mut fixture = Self { numerics, has_nan, is_coarse, arguments: vec![], results: vec![] };
        match problem {
            Problem::Conv(conv) => fixture.add_conv(conv),
            Problem::Matmul(matmul) => fixture.add_matmul(matmul),
            Problem::Pointwise(pointwise) => fixture.add_pointwise(pointwise),
        }
        fixture
    }

    fn add_conv(&mut self, conv: &ConvProblem) {
        let terms = match conv.pass {
            ConvPass::Forward => conv.in_channels * conv.taps(),
            ConvPass::InputGrad => conv.out_channels * conv.taps(),
            ConvPass::WeightGrad => conv.batch * conv.output_pixels(),
        };
        let mut tensors = [
            (Operand::Input, conv.input_shape(), conv.input),
            (Operand::Weight, conv.weight_shape(), conv.weight),
            (Operand::Output, conv.output_shape(), conv.output),
        ]
        .map(|(operand, shape, layout)| Tensor::zeros(operand, conv.numerics.dtype, shape, layout));
        for tensor in tensors.iter_mut().filter(|tensor| tensor.operand != conv.result()) {
            self.randomise(tensor, (terms as f64).powf(-0.25));
            // A weight's gradient would be all NaN, and show nothing.
            if self.has_nan
                && tensor.operand != Operand::Weight
                && conv.pass != ConvPass::WeightGrad
            {
                spoil_every_other(&mut tensor.values, conv.batch);
            }
        }
        let mut values = tensors.each_ref().map(|tensor| tensor.values.clone());
        if let Some(shape) = conv.dense_shape(conv.source()).filter(|_| !conv.prologue.is_plain()) {
            let (like, fusion) = (&tensors[conv.source().index()], &conv.prologue);
            let prologue =
                Application { fusion, side: Operand::Prologue, like, shape, by_rows: false };
            let loaded = self.apply(&prologue, &like.values, &[]).into_iter();
            values[like.operand.index()] = loaded.map(|value| rounded(like.dtype, value)).collect();
        }
        let [input, weight, output] = &mut values;
        convolve(conv, input, weight, output);
        if conv.has_bias {
            let bias = self.add_bias(Operand::Bias, conv.groups * conv.out_channels);
            for (plane, sums) in output.chunks_mut(conv.output_pixels()).enumerate() {
                sums.iter_mut().for_each(|sum| *sum += bias[plane % bias.len()]);
            }
        }
        let like = &tensors[conv.result().index()];
        let [images, channels, pixels @ ..] = like.shape;
        let (pixels, channels_last) = (pixels.iter().product(), like.layout.strides[1] == 1);
        let shape = DenseShape { images, channels, pixels, channels_last };
        let (fusion, side) = (&conv.epilogue, Operand::Epilogue);
        let epilogue = Application { fusion, side, like, shape, by_rows: false };
        let results = self.apply(&epilogue, &values[like.operand.index()], &[]);
        tensors[conv.result().index()].values = results;
        for tensor in tensors {
            let is_result = tensor.operand == conv.result();
            if is_result { &mut self.results } else { &mut self.arguments }.push(tensor);
        }
    }

    fn add_matmul(&mut self, matmul: &MatmulProblem) {
        let &MatmulProblem { rows, columns, depth, .. } = matmul;
        let deviation = (depth as f64).powf(-0.25);
        let mut x = self.add_matrix(Operand::Input, [rows, depth], matmul.input, deviation);
        if let Some(norm) = matmul.row_norm {
            self.normalise(&mut x, norm, depth, deviation);
        }
        let mut project = |[weight, bias]: [Operand; 2], layout, has_bias: bool| {
            let weight = self.add_matrix(weight, [columns, depth], layout, deviation);
            let bias = has_bias.then(|| self.add_bias(bias, columns));
            product(&x, &weight, bias.as_deref(), depth)
        };
        let gate = project([Operand::Weight, Operand::Bias], matmul.weight, matmul.has_bias);
        let up = (matmul.up_weight)
            .map(|up| project([Operand::UpWeight, Operand::UpBias], up, matmul.has_up_bias));
        let layout =
            MatrixLayout { outer_stride: columns, depth_stride: 1, alignment: MAX_ALIGNMENT };
        let like = self.matrix(Operand::Output, [rows, columns], layout);
        let (fusion, side, shape) = (&matmul.epilogue, Operand::Epilogue, matmul.result_shape());
        let epilogue = Application { fusion, side, like: &like, shape, by_rows: true };
        let values = self.apply(&epilogue, &gate, &up.unwrap_or_default());
        self.results.push(Tensor { values, ..like });
    }

    fn normalise(&mut self, x: &mut [f64], norm: RowNorm, depth: usize, deviation: f64) {
        let layout = MatrixLayout { outer_stride: 0, depth_stride: 1, alignment: MAX_ALIGNMENT };
        let scale =
            norm.has_scale.then(|| self.add_matrix(RowNorm::SCALE, [1, depth], layout, deviation));
        for row in x.chunks_mut(depth) {
            let root = (root_mean_square(row).powi(2) + f64::from(norm.epsilon())).sqrt();
            for (k, value) in row.iter_mut().enumerate() {
                *value *= scale.as_ref().map_or(1.0, |scale| scale[k]) / root;
            }
        }
    }

    fn add_pointwise(&mut self, &PointwiseProblem { shape, ref fusion, .. }: &PointwiseProblem) {
        let DenseShape { images, channels, pixels, channels_last } = shape;
        let [channel, pixel] = if channels_last { [1, channels] } else { [pixels, 1] };
        let strides = [channels * pixels, channel, 0, 0, pixel];
        let (layout, dtype) =
            (ConvLayout { strides, alignment: MAX_ALIGNMENT }, self.numerics.dtype);
        let [mut input, output] = [Operand::Input, Operand::Output]
            .map(|operand| Tensor::zeros(operand, dtype, [images, channels, 1, 1, pixels], layout));
        input.randomise(1.0);
        let pass =
            Application { fusion, side: Operand::Epilogue, like: &input, shape, by_rows: false };
        let values = self.apply(&pass, &input.values, &[]);
        self.arguments.extend(fusion.reads_value().then_some(input));
        self.results.extend(fusion.returned().map(|_| Tensor { values, ..output }));
    }

    /// Adds a fusion's own tensors, and gives what it returns.
    fn apply(&mut self, application: &Application, values: &[f64], ups: &[f64]) -> Vec<f64> {
        let (returned, tensors) = application.run(values, ups);
        for (tensor, side) in tensors.into_iter().zip(application.fusion.tensors()) {
            if side.is_written { &mut self.results } else { &mut self.arguments }.push(tensor);
        }
        returned
    }

    fn randomise(&self, tensor: &mut Tensor, deviation: f64) {
        tensor.randomise(deviation);
        if self.is_coarse {
            tensor.coarsen();
        }
    }

    fn matrix(&self, operand: Operand, [outer, inner]: [usize; 2], layout: MatrixLayout) -> Tensor {
        let strides = [0, 0, 0, layout.outer_stride, layout.depth_stride];
        let layout = ConvLayout { strides, alignment: layout.alignment };
        Tensor::zeros(operand, self.numerics.dtype, [1, 1, 1, outer, inner], layout)
    }

    fn add_matrix(
        &mut self,
        operand: Operand,
        shape: [usize; 2],
        layout: MatrixLayout,
        deviation: f64,
    ) -> Vec<f64> {
        let mut tensor = self.matrix(operand, shape, layout);
        self.randomise(&mut tensor, deviation);
        if self.has_nan && operand == Operand::Input {
            spoil_every_other(&mut tensor.values, shape[0]);
        }
        let values = tensor.values.clone();
        self.arguments.push(tensor);
        values
    }

    /// A problem does not record a bias's alignment, so it gets the least.
    fn add_bias(&mut self, operand: Operand, channels: usize) -> Vec<f64> {
        let alignment = self.numerics.dtype.bytes();
        let layout = MatrixLayout { outer_stride: 0, depth_stride: 1, alignment };
        self.add_matrix(operand, [1, channels], layout, 1.0)
    }

    /// Judges the memory of each result, in order.
    pub fn judge(&self, memories: &[Vec<u8>]) -> Outcome {
        let mut worst = 0.0f64;
        for (result, memory) in self.results.iter().zip(memories) {
            worst = worst.max(self.judge_result(result, &result.read(memory))?);
        }
        Ok(format!("error {worst:.1e}"))
    }

    /// A norm would hide a few wrong elements, so each also has a limit of its own: the one
    /// rounding of the result, and the noise of its sum.
    fn judge_result(&self, right: &Tensor, actual: &[f64]) -> Outcome<f64> {
        let coarser = [self.numerics.dtype, right.dtype].into_iter().min_by_key(|it| it.bytes());
        let (limit, noise) = match coarser.expect("there are two") {
            DType::Float16 => (5e-4, 2e-4),
            DType::Bfloat16 => (4e-3, 2e-4),
            DType::Float32 if self.numerics.tf32 => (5e-4, 2e-2),
            DType::Float32 => (1e-5, 1e-4),
            DType::Float64 => (1e-13, 1e-12),
        };
        let distance =
            |(a, b): (&f64, &f64)| if a.is_nan() && b.is_nan() { 0.0 } else { (a - b).abs() };
        let errors: Vec<f64> = actual.iter().zip(&right.values).map(distance).collect();
        // `max` turns NaN into 0.
        let sizes: Vec<f64> = right.values.iter().map(|value| value.abs().max(0.0)).collect();
        let typical = root_mean_square(&sizes);
        let error = root_mean_square(&errors) / typical.max(f64::MIN_POSITIVE);
        let is_close = |i: usize| errors[i] <= limit * sizes[i] + noise * typical.max(1.0);
        let wrong: Vec<usize> = (0..actual.len()).filter(|&i| !is_close(i)).collect();
        if wrong.is_empty() && (error <= limit || actual.len() < FEWEST_FOR_A_NORM) {
            return Ok(error);
        }
        let mut report = format!(
            "{:?} {:?}: error {error:.2e}, limit {limit:.0e}; {} of {} elements are wrong, {} NaN",
            right.operand,
            right.shape,
            wrong.len(),
            actual.len(),
            actual.iter().filter(|value| value.is_nan()).count(),
        );
        for &i in wrong.iter().take(6) {
            let (at, expected) = (right.coordinates(i), right.values[i]);
            write!(report, "\n{at:?} is {:.5}, not {expected:.5}", actual[i]).unwrap();
        }
        for dimension in (0..5).filter(|&d| right.shape[d] > 1 && !wrong.is_empty()) {
            let indices = wrong.iter().map(|&i| right.coordinates(i)[dimension]).collect();
            write!(report, "\nwrong along dimension {dimension}: {}", ranges(indices)).unwrap();
        }
        Err(report)
    }
}

fn spoil_every_other(values: &mut [f64], samples: usize) {
    let samples = values.chunks_mut(values.len() / samples);
    samples.skip(1).step_by(2).for_each(|sample| sample.fill(f64::NAN));
}

fn root_mean_square(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

/// The first few runs of adjacent indices.
fn ranges(mut indices: Vec<usize>) -> String {
    indices.sort_unstable();
    let runs = indices.chunk_by(|a, b| a + 1 >= *b).take(12);
    runs.map(|run| format!("{}-{}", run[0], run[run.len() - 1])).collect::<Vec<_>>().join(" ")
}
