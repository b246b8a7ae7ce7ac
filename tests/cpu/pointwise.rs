//! Fusions with no product.

use naiad::backend::{Backend, Invocation, Operands, Sizes, StdHost};
use naiad::cpu::CpuBackend;
use naiad::problem::*;
use proptest::prelude::*;

use crate::case::Case;
use crate::expected::evaluate;
use crate::fusion::{Role, any_fusion, apply, every_function, flat};
use crate::{any_numerics, numerics, seeded};

const STATISTICS: &str = "x = value; sum x float64; sum x x float64; sum_image x; return x";

fn case(problem: PointwiseProblem, adjust: impl FnOnce(&mut Case)) -> Case {
    let PointwiseProblem { numerics, shape, fusion, .. } = problem;
    let mut case = Case::new(Problem::Pointwise(problem));
    adjust(&mut case);
    let dense = || (0..shape.elements()).collect();
    let values = fusion.reads_value().then(|| case.source(Operand::Input, dense()));
    let results = apply(&mut case, &fusion, (shape, Operand::Epilogue), values.as_slice());
    if fusion.returned().is_some() {
        case.expect(Operand::Output, numerics.dtype, dense(), results);
    }
    case
}

fn single(shape: DenseShape, steps: &str) -> PointwiseProblem {
    let fusion = steps.parse().unwrap();
    PointwiseProblem { numerics: numerics(DType::Float32), shape, fusion, in_place: false }
}

/// Applies a function to the value and to two loaded tensors, as far as it takes them.
fn alone(function: Function, len: usize) -> PointwiseProblem {
    let arguments = ["a", "b", "c"][..function.arity()].join(" ");
    single(
        flat(len),
        &format!("a = value; b = load; c = load; y = {function} {arguments}; return y"),
    )
}

fn any_shape() -> impl Strategy<Value = DenseShape> {
    let sizes = prop_oneof![
        3 => [1..4usize, 1..40, 1..60],
        1 => [1..40usize, 1..70, 1..2],
        1 => [1..3usize, 1..3, 1..3000],
        1 => [1..2usize, 1..3000, 1..4],
    ];
    (sizes, any::<bool>()).prop_map(|([images, channels, pixels], channels_last)| DenseShape {
        images,
        channels,
        pixels,
        channels_last,
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn matches_float64(numerics in any_numerics(), shape in any_shape(), fusion in any_fusion(Role::Pointwise)) {
        case(PointwiseProblem { numerics, shape, fusion, in_place: false }, |_| {}).check(1, &[]);
    }
}

#[test]
fn functions_hold_from_tiny_values_to_huge_ones() {
    for function in every_function() {
        for bound in [1e-10, 0.01, 1.0, 3.0, 12.0, 100.0, 1e8] {
            case(alone(function, 2000), |case| case.values = [-bound, bound]).check(1, &[]);
        }
    }
}

#[test]
fn corners_and_values_that_are_not_finite_give_pytorchs_results() {
    let corners = [0.0, -1.0, 3.0, -3.0, 6.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let every = |step: usize| Vec::from_iter((0..512).map(|index| corners[index / step % 8]));
    let (mut arguments, host) = ([1, 8, 64].map(every), StdHost::new(1));
    for (function, backend) in every_function()
        .into_iter()
        .flat_map(|function| CpuBackend::all().into_iter().map(move |it| (function, it)))
    {
        let (mut results, mut operands) = (vec![7.0f32; 512], Operands::default());
        let places = [Operand::Input, Operand::Epilogue(0), Operand::Epilogue(1), Operand::Output];
        for (operand, values) in places.into_iter().zip(arguments.iter_mut().chain([&mut results]))
        {
            operands[operand] = values.as_mut_ptr().cast();
        }
        let problem = Problem::Pointwise(alone(function, 512));
        let config = backend.candidates(&problem, Sizes::Fixed)[0];
        let plan = backend.build(&problem, &config, Sizes::Fixed).unwrap();
        // SAFETY: each tensor is 512 float32 values of its own.
        backend.run(&plan, unsafe { Invocation::new(&problem, &operands, &host) }).unwrap();
        for (index, actual) in results.into_iter().map(f64::from).enumerate() {
            let at = arguments.each_ref().map(|values| f64::from(values[index]));
            let expected = evaluate(function, at, DType::Float32);
            let is_right = (actual - expected).abs() < 1e-5 * expected.abs()
                || actual == expected
                || (actual.is_nan() && expected.is_nan());
            assert!(is_right, "{function} of {at:?} gave {actual} for {expected}");
        }
    }
}

#[test]
fn sums_of_many_tasks_have_the_same_bits_on_any_threads() {
    let backend = CpuBackend::new();
    for channels_last in [false, true] {
        for [images, channels, pixels] in [[2, 3, 70_001], [300, 40, 30]] {
            let problem =
                single(DenseShape { images, channels, pixels, channels_last }, STATISTICS);
            let config = backend.candidates(&Problem::Pointwise(problem), Sizes::Fixed)[0];
            let mut case = case(problem, |_| {});
            let mut run = |threads| case.run(&backend, &config, &StdHost::new(threads)).unwrap();
            assert!(run(1) == run(3));
        }
    }
}

#[test]
fn steps_on_vectors_do_not_cancel() {
    let steps = "x = value; a = load_channel float64; b = add a 1e6; b = sub b 1e6; b = sub b a; \
        x = add x b; return x";
    for channels_last in [false, true] {
        let shape = DenseShape { images: 2, channels: 70, pixels: 5, channels_last };
        let mut case = Case::new(Problem::Pointwise(single(shape, steps)));
        case.values = [1.0, 2.0];
        let dense = || (0..shape.elements()).collect();
        let values = case.source(Operand::Input, dense());
        case.typed_source(Operand::Epilogue(0), DType::Float64, (0..70).collect());
        case.expect(Operand::Output, DType::Float32, dense(), values);
        case.check(1, &[]);
    }
}

#[test]
fn a_variance_survives_a_large_mean() {
    let backend = CpuBackend::new();
    for channels_last in [false, true] {
        let shape = DenseShape { images: 1, channels: 2, pixels: 100_000, channels_last };
        let problem = single(shape, STATISTICS);
        let config = backend.candidates(&Problem::Pointwise(problem), Sizes::Fixed)[0];
        let mut case = case(problem, |case| case.values = [9_999.0, 10_001.0]);
        let sums = case.run(&backend, &config, &StdHost::new(1)).unwrap();
        let variance = sums[2] / 1e5 - (sums[0] / 1e5).powi(2);
        assert!((variance - 1.0 / 3.0).abs() < 0.01, "{variance}");
    }
}
