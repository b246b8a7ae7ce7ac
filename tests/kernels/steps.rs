//! Fusions for the cases to name, and their meaning in float64.

use naiad::problem::*;

use crate::reference::{activate, slope};
use crate::tensor::{Tensor, rounded};

const NAMED: &[(&str, &str)] = &[
    // Batch normalisation in eval, from the live parameters.
    (
        "norm",
        "z = rounded; w = load_channel float32; b = load_channel; m = load_channel; \
         v = load_channel float32; v = mul v v; v = add v 0.5; s = rsqrt v; s = mul s w; \
         m = mul m s; b = sub b m; z = mul z s; z = add z b; y = relu z; return y",
    ),
    (
        "norm_residual",
        "z = rounded; s = load_channel float64; b = load_channel float64; b = mul b s; r = load; \
         z = mul z s; z = add z b; z = add z r; y = hardswish z; return y",
    ),
    ("statistics", "z = rounded; return z; sum z float64; sum z z float64"),
    ("image_statistics", "z = rounded; return z; sum_image z float32; sum z z"),
    // A data gradient joins a skip's, and passes back through an activation and two norms.
    (
        "backward",
        "g = rounded; skip = load 16; z = load; s = load_channel float32; g = add g skip; \
         u = mul z s; g = silu_grad g u; return g; sum g float32; sum g z float32",
    ),
    ("gelu_backward", "g = rounded; z = load; g = gelu_grad g z; return g; sum g"),
    (
        "gate_backward",
        "g = rounded; a = load; b = load; t = mul g b; t = gelu_tanh_grad t a; return t; \
         a = gelu_tanh a; a = mul a g; store a",
    ),
    ("excite", "x = rounded; s = load_image; s = sigmoid s; y = mul x s; return y; sum_image y"),
    ("leaky_twin", "x = value; return x; m = less 0 x; n = mul x 0.1; y = select m x n; store y"),
    ("wide", "x = value; r = load float32; y = add x r; return y; store y float32"),
    (
        "gate_residual",
        "x = value; u = up; r = load; x = tanh x; x = mul x u; x = add x r; return x",
    ),
    ("affine", "x = value; s = load_channel; b = load_channel; x = mul x s; x = add x b; return x"),
    ("leaky", "x = value; n = mul x 0.2; y = max x n; return y"),
    ("only_statistics", "z = value; sum z float32; sum z z float32"),
    ("only_sums", "a = load; b = load float32; sum a b float64; sum b"),
    (
        "functions",
        "x = value; a = mul x x; e = exp x; store e; l = log1p a; store l; f = erf x; store f; \
         q = sqrt a; q = add q 1; q = div x q; q = min q 0.3; q = max q -inf; store q; \
         c = less_equal x 0.25; r = round x; r = mul r c; return r",
    ),
    (
        "slopes",
        "g = value; x = load; x = mul x 4; a = relu6_grad g x; store a; a = hardswish_grad g x; \
         store a; a = sigmoid_grad g x; store a; a = tanh_grad g x; store a; a = relu_grad g x; \
         return a",
    ),
];

/// One of those, or the text of the variable `STEPS_name`.
pub fn named(name: &str) -> Fusion {
    let listed = NAMED.iter().find(|(known, _)| *known == name).map(|(_, text)| text.to_string());
    let text = listed.or(std::env::var(format!("STEPS_{name}")).ok()).expect("known steps");
    text.parse().unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// A fusion over the elements of `like`.
pub struct Application<'a> {
    pub fusion: &'a Fusion,
    pub side: fn(u8) -> Operand,
    pub like: &'a Tensor,
    pub shape: DenseShape,
    /// Whether the values go along the channels first, as a matrix's do.
    pub by_rows: bool,
}

impl Application<'_> {
    /// Gives what is returned, and the fusion's own tensors: random if read, and right if written.
    pub fn run(&self, values: &[f64], ups: &[f64]) -> (Vec<f64>, Vec<Tensor>) {
        let DenseShape { channels, pixels, .. } = self.shape;
        let mut tensors = self.tensors();
        let (mut returned, mut given) = (Vec::new(), Vec::new());
        for (i, &value) in values.iter().enumerate() {
            let plane = if self.by_rows { i % channels } else { i / pixels };
            let place = |tensor: u8| match self.fusion.tensors()[usize::from(tensor)].extent {
                Extent::Element => (usize::from(tensor), i),
                Extent::Image => (usize::from(tensor), plane),
                _ => (usize::from(tensor), plane % channels),
            };
            given.clear();
            for step in self.fusion.steps() {
                let argument = |n: usize| given[usize::from(step.arguments()[n])];
                let mut at = |(tensor, index): (usize, usize), added: f64| {
                    tensors[tensor].values[index] += added;
                    tensors[tensor].values[index]
                };
                let result = match *step {
                    Step::Value => value,
                    Step::Rounded => rounded(self.like.dtype, value),
                    Step::Up => ups[i],
                    Step::Constant(constant) => self.fusion.constant(constant),
                    Step::Load(tensor) => at(place(tensor), 0.0),
                    Step::Apply(function, _) => self.apply(function, argument),
                    Step::Return(_) => {
                        returned.push(argument(0));
                        0.0
                    }
                    Step::Store { tensor, .. } => at(place(tensor), argument(0)),
                    Step::Sum { tensor, .. } => at(place(tensor), argument(0) * argument(1)),
                };
                given.push(result);
            }
        }
        (returned, tensors)
    }

    fn apply(&self, function: Function, argument: impl Fn(usize) -> f64) -> f64 {
        let (a, b) = (argument(0), || argument(1));
        match function {
            Function::Add => a + b(),
            Function::Sub => a - b(),
            Function::Mul => a * b(),
            Function::Div => a / b(),
            Function::Min | Function::Max if a.is_nan() || b().is_nan() => f64::NAN,
            Function::Min => a.min(b()),
            Function::Max => a.max(b()),
            Function::Less => f64::from(a < b()),
            Function::LessEqual => f64::from(a <= b()),
            Function::Select => argument(if a == 0.0 { 2 } else { 1 }),
            Function::Exp => a.exp(),
            Function::Log1p => a.ln_1p(),
            Function::Erf => libm::erf(a),
            Function::Sqrt => a.sqrt(),
            Function::Rsqrt => a.sqrt().recip(),
            Function::Round => rounded(self.like.dtype, a),
            Function::Activate(activation) => activate(activation, a),
            Function::ActivateGrad(activation) => a * slope(activation, b()),
        }
    }

    fn tensors(&self) -> Vec<Tensor> {
        let footprints = self.shape.footprints(self.fusion, self.like.dtype, self.side);
        let make = |(footprint, side): (Footprint, &SideTensor)| {
            let (period, gap) = (self.shape.period(), side.gap as usize);
            let (shape, strides) = match side.extent {
                Extent::Element => {
                    let with_gaps = |stride: usize| stride + stride / period * gap;
                    (self.like.shape, self.like.layout.strides.map(with_gaps))
                }
                _ => ([1, 1, 1, 1, footprint.span], [0, 0, 0, 0, 1]),
            };
            let layout = ConvLayout { strides, alignment: footprint.alignment };
            let mut tensor = Tensor::zeros(footprint.operand, footprint.dtype, shape, layout);
            if !side.is_written {
                tensor.randomise(1.0);
            }
            tensor
        };
        footprints.zip(self.fusion.tensors()).map(make).collect()
    }
}
