//! Products of any type and strides, on `portable/matmul.cu`.

use super::epilogue::Epilogue;
use super::portable::{Access, Product, Tiles};
use super::repack::Factor;
use super::{Target, unit_elements};
use crate::Result;
use crate::cuda::program::Program;
use crate::problem::MatmulProblem;

pub(super) fn candidates(matmul: &MatmulProblem, target: Target) -> Vec<Tiles> {
    product(matmul, &Factor::of(matmul)).candidates(target)
}

pub(super) fn program(matmul: &MatmulProblem, tiles: &Tiles, target: Target) -> Result<Program> {
    let mut program = Program::default();
    let [input, mut weight, mut up_weight] = Factor::of(matmul);
    if weight.layout.depth_stride != up_weight.layout.depth_stride {
        for factor in [&mut weight, &mut up_weight] {
            if factor.layout.depth_stride != 1 {
                *factor = factor.repacked(&mut program, target);
            }
        }
    }
    let factors = [input, weight, up_weight];
    let product = product(matmul, &factors);
    let largest = factors.iter().map(Factor::span).fold(product.largest_index(tiles), usize::max);
    let mut launch = target.launch("matmul", "portable/matmul.cu", matmul.numerics, largest);
    for (name, factor) in Factor::NAMES.iter().zip(factors) {
        factor.describe(&mut launch, name);
    }
    product.launch(&mut program, launch, tiles, target)?;
    Ok(program)
}

fn product(matmul: &MatmulProblem, [input, weight, up_weight]: &[Factor; 3]) -> Product {
    let unit = unit_elements(matmul.numerics);
    let access = |factors: &[&Factor]| {
        if factors.iter().all(|factor| factor.vector() == unit) {
            Access::Units
        } else if factors[0].layout.depth_stride == 1 {
            Access::AlongDepth
        } else {
            Access::AlongOuter
        }
    };
    Product {
        numerics: matmul.numerics,
        rows: matmul.rows,
        columns: matmul.columns,
        depth: matmul.depth,
        slices: 1,
        products: matmul.products(),
        access: [access(&[input]), access(&[weight, up_weight])],
        epilogue: Epilogue::of_matmul(matmul),
    }
}
