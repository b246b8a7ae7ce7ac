//! A product whose factors `cp.async` can read, in place or after copies.

use crate::cuda::families::common::conv_tensor::pointwise_factors;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::packing::Copies;
use crate::cuda::families::common::unit_elements;
use crate::problem::{Numerics, Problem};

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
    /// The input and the two weights, each as `[line, element]`. A line is whole, aligned units.
    pub lines: [Factor; 3],
    /// For the input and the weights: whether lines run along the outer index, not the depth.
    pub transposed: [bool; 2],
    pub copies: Copies,
}

impl LinedGemm {
    pub fn of(problem: &Problem) -> Option<Self> {
        match problem {
            Problem::Matmul(matmul) => {
                let factors = &Factor::of(matmul)[..=matmul.products()];
                Some(Self::new(factors, Epilogue::of_matmul(matmul)))
            }
            Problem::Conv(conv) => {
                Some(Self::new(&pointwise_factors(conv)?, Epilogue::of_conv(conv)))
            }
            Problem::Pointwise(_) => None,
        }
    }

    /// Of an input and one or two weights. A copy keeps the order that its factor has, unless a
    /// gate's two weights differ.
    fn new(factors: &[Factor], epilogue: Epilogue) -> Self {
        let Factor { numerics, outer: rows, depth, .. } = factors[0];
        let (columns, products) = (factors[1].outer, factors.len() - 1);
        let transposed =
            [factors[0].lies_along_outer(), factors[1..].iter().all(Factor::lies_along_outer)];
        let mut copies = Copies::default();
        let mut lines_of = |i: usize| {
            let lines = if transposed[i.min(1)] { factors[i].transposed() } else { factors[i] };
            if lines.vector() == unit_elements(numerics) { lines } else { copies.align(&lines) }
        };
        let (input, weight) = (lines_of(0), lines_of(1));
        let lines = [input, weight, if products == 2 { lines_of(2) } else { weight }];
        let epilogue = epilogue.beside(copies.bytes());
        Self { numerics, rows, columns, depth, products, epilogue, lines, transposed, copies }
    }
}
