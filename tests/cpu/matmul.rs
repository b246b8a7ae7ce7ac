//! Linear layers and gated projections.

use naiad::Error;
use naiad::backend::{Backend, Sizes, StdHost};
use naiad::cpu::{CpuBackend, CpuConfig};
use naiad::problem::*;
use proptest::prelude::*;

use crate::case::Case;
use crate::fusion::{Role, any_fusion, apply};
use crate::tensor::{Arrangement, offsets};
use crate::{any_activation, any_numerics, any_strays, numerics, seeded, small_blocks};

fn layout(arrangement: Arrangement<2>, outer: usize, depth: usize) -> MatrixLayout {
    let [outer_stride, depth_stride] = arrangement.strides([outer, depth]);
    MatrixLayout { outer_stride, depth_stride, alignment: 2 }
}

/// A linear layer in float32, with contiguous factors.
fn plain([rows, columns, depth]: [usize; 3]) -> MatmulProblem {
    MatmulProblem {
        numerics: numerics(DType::Float32),
        rows,
        columns,
        depth,
        input: layout(Arrangement::contiguous(), rows, depth),
        weight: layout(Arrangement::contiguous(), columns, depth),
        up_weight: None,
        has_bias: false,
        has_up_bias: false,
        epilogue: Fusion::default(),
        row_norm: None,
    }
}

fn case(problem: &MatmulProblem, adjust: impl FnOnce(&mut Case)) -> Case {
    let MatmulProblem { rows, columns, depth, .. } = *problem;
    let mut case = Case::new(Problem::Matmul(*problem));
    adjust(&mut case);
    let factor = |outer, layout: MatrixLayout| {
        offsets(&[outer, depth], &[layout.outer_stride, layout.depth_stride])
    };
    let x = case.source(Operand::Input, factor(rows, problem.input));
    let mut product = |[weight, bias]: [Operand; 2], layout, has_bias| {
        let weight = case.source(weight, factor(columns, layout));
        let mut sums = case.bias(bias, has_bias, columns).repeat(rows);
        for (index, sum) in sums.iter_mut().enumerate() {
            let (row, column) = (index / columns * depth, index % columns * depth);
            (0..depth).for_each(|term| sum.add(x[row + term].times(weight[column + term])));
        }
        sums
    };
    let mut products =
        vec![product([Operand::Weight, Operand::Bias], problem.weight, problem.has_bias)];
    if let Some(layout) = problem.up_weight {
        products.push(product([Operand::UpWeight, Operand::UpBias], layout, problem.has_up_bias));
    }
    let over = (problem.result_shape(), Operand::Epilogue as _);
    let results = apply(&mut case, &problem.epilogue, over, &products);
    case.expect(Operand::Output, problem.numerics.dtype, (0..rows * columns).collect(), results);
    case
}

fn any_problem() -> impl Strategy<Value = MatmulProblem> {
    let sizes = prop_oneof![
        [1..20usize, 1..20, 1..20],
        [1..10usize, 1..150, 1..700],
        [1..140usize, 1..140, 1..100],
    ];
    let arrangements = prop::array::uniform(Arrangement::any());
    (sizes, any_numerics(), any_activation(), any::<[bool; 5]>(), arrangements).prop_map(
        |(sizes, numerics, activation, flags, [input, weight, up_weight])| {
            let (
                [rows, columns, depth],
                [is_gated, has_bias, has_up_bias, saves_products, has_residual],
            ) = (sizes, flags);
            MatmulProblem {
                numerics,
                input: layout(input, rows, depth),
                weight: layout(weight, columns, depth),
                up_weight: is_gated.then(|| layout(up_weight, columns, depth)),
                has_bias,
                has_up_bias: is_gated && has_up_bias,
                epilogue: LayerSteps { activation, gated: is_gated, has_residual, saves_products }
                    .into(),
                ..plain(sizes)
            }
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn matches_float64(problem in any_problem(), threads in 1..5usize, others in small_blocks()) {
        case(&problem, |_| {}).check(threads, &others);
    }

    #[test]
    fn epilogues_match_float64(problem in any_problem(), steps in any_fusion(Role::Epilogue), gate in any_fusion(Role::Gate), others in small_blocks()) {
        let epilogue = if problem.up_weight.is_some() { gate } else { steps };
        case(&MatmulProblem { epilogue, ..problem }, |_| {}).check(2, &others);
    }

    /// Some processors multiply these two terms at a time.
    #[test]
    fn contiguous_bfloat16_matches_float64(rows in 1..70usize, columns in 1..70usize, pairs in 1..90usize, others in small_blocks()) {
        let problem = MatmulProblem { numerics: numerics(DType::Bfloat16), ..plain([rows, columns, 2 * pairs]) };
        case(&problem, |_| {}).check(1, &others);
    }

    #[test]
    fn nan_and_infinity_reach_only_their_row_or_column(problem in any_problem(), strays in any_strays()) {
        case(&problem, |case| case.strays = strays).check(1, &[]);
    }
}

#[test]
fn products_of_several_blocks_match_float64() {
    for sizes in [[1100, 530, 10], [30, 70, 1100], [3, 200, 9000]] {
        let linear = plain(sizes);
        let epilogue = LayerSteps { gated: true, ..Default::default() }.into();
        let gated =
            MatmulProblem { epilogue, up_weight: Some(linear.weight), has_bias: true, ..linear };
        for dtype in [DType::Float32, DType::Bfloat16] {
            case(&MatmulProblem { numerics: numerics(dtype), ..gated }, |_| {}).check(3, &[]);
        }
    }
}

#[test]
fn error_does_not_grow_with_the_length_of_a_sum() {
    case(&plain([1, 2, 1_000_000]), |case| case.values = [0.5, 1.0]).check(1, &[]);
}

#[test]
fn edited_configurations_are_refused() {
    let (backend, problem) = (CpuBackend::new(), Problem::Matmul(plain([9, 9, 9])));
    let good = backend.candidates(&problem, Sizes::Fixed)[0];
    for size in [0, usize::MAX] {
        let edits = [
            CpuConfig { rows: size, ..good },
            CpuConfig { columns: size, ..good },
            CpuConfig { depth: size, ..good },
        ];
        for config in edits {
            let plan = backend.build(&problem, &config, Sizes::Fixed);
            assert!(matches!(plan, Err(Error::Inapplicable(_))), "{config:?}");
        }
    }
}

#[test]
fn lack_of_workspace_is_an_error() {
    let (backend, problem) = (CpuBackend::new(), plain([40, 40, 40]));
    let config = backend.candidates(&Problem::Matmul(problem), Sizes::Fixed)[0];
    let result =
        case(&problem, |_| {}).run(&backend, &config, &StdHost::new(2).with_workspace_limit(0));
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
}
