//! The product that a problem is.

use super::convolution;
use super::gemm::LinedGemm;
use super::reader::Reader;
use crate::cuda::families::common::Target;
use crate::cuda::families::common::factor::Factor;
use crate::cuda::families::common::fusion::Epilogue;
use crate::problem::Problem;
use crate::{Error, Result};

impl LinedGemm {
    pub fn of(problem: &Problem, reader: Reader, target: Target) -> Result<Self> {
        let product = match problem {
            Problem::Conv(conv) => convolution::product(conv, reader, target),
            Problem::Matmul(matmul) => {
                let factors = &Factor::of(matmul)[..=matmul.products()];
                Some(Self::of_factors(reader, factors, Epilogue::of_matmul(matmul)))
            }
            Problem::Pointwise(_) => None,
        };
        product.ok_or(Error::Inapplicable("the tensors make no product"))
    }
}
