//! The three passes of a convolution.

use naiad::backend::{Backend, Sizes, StdHost};
use naiad::cpu::CpuBackend;
use naiad::problem::*;
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::Case;
use crate::expected::Expected;
use crate::fusion::{Role, any_fusion, apply, flat};
use crate::tensor::{Arrangement, offsets};
use crate::{any_activation, any_numerics, any_strays, numerics, seeded, small_blocks};

const PASSES: [ConvPass; 3] = [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad];

const fn axis(input: usize, filter: usize, stride: usize, padding: usize) -> Axis {
    Axis { input, filter, stride, padding, dilation: 1 }
}

/// In float32 and contiguous. `sizes` are the batch, the groups, and one group's channels.
fn plain(pass: ConvPass, sizes: [usize; 4], axes: [Axis; 3]) -> ConvProblem {
    let [batch, groups, in_channels, out_channels] = sizes;
    let layout = ConvLayout { strides: [0; 5], alignment: MAX_ALIGNMENT };
    let problem = ConvProblem {
        pass,
        numerics: numerics(DType::Float32),
        batch,
        groups,
        in_channels,
        out_channels,
        axes,
        has_bias: false,
        prologue: Fusion::default(),
        epilogue: Fusion::default(),
        input: layout,
        weight: layout,
        output: layout,
    };
    arranged(problem, [Arrangement::contiguous(); 3])
}

fn arranged(mut problem: ConvProblem, [input, weight, output]: [Arrangement<5>; 3]) -> ConvProblem {
    let result = problem.result();
    let strides = |operand, arrangement: Arrangement<5>, shape| {
        if operand == result { arrangement.dense() } else { arrangement }.strides(shape)
    };
    problem.input.strides = strides(Operand::Input, input, problem.input_shape());
    problem.weight.strides = strides(Operand::Weight, weight, problem.weight_shape());
    problem.output.strides = strides(Operand::Output, output, problem.output_shape());
    problem
}

/// The input pixel, tap and output pixel of every product within one pair of channels. The forward
/// pass and the weight gradient also multiply padding, which has no input pixel.
fn products(problem: &ConvProblem) -> Vec<[Option<usize>; 3]> {
    problem.axes.iter().fold(vec![[Some(0); 3]], |outer, axis| {
        let (mut all, extents) = (Vec::new(), [axis.input, axis.filter, axis.output()]);
        for outer in outer {
            for output in 0..axis.output() {
                for tap in 0..axis.filter {
                    let input =
                        (output * axis.stride + tap * axis.dilation).wrapping_sub(axis.padding);
                    let inner = [input, tap, output];
                    let at = |i: usize| (inner[i] < extents[i]).then_some(inner[i]);
                    all.push([0, 1, 2].map(|i| Some(outer[i]? * extents[i] + at(i)?)));
                }
            }
        }
        all.retain(|[input, ..]| input.is_some() || problem.pass != ConvPass::InputGrad);
        all
    })
}

/// What a fusion makes of a dense tensor's values, which lie at these offsets.
fn fused(
    case: &mut Case,
    fusion: &Fusion,
    (shape, side): (Option<DenseShape>, fn(u8) -> Operand),
    offsets: &[usize],
    values: &[Expected],
) -> Vec<Expected> {
    let mut in_memory = values.to_vec();
    offsets.iter().zip(values).for_each(|(&offset, &value)| in_memory[offset] = value);
    let results = apply(case, fusion, (shape.unwrap_or(flat(values.len())), side), &[in_memory]);
    offsets.iter().map(|&offset| results[offset]).collect()
}

fn case(problem: &ConvProblem, adjust: impl FnOnce(&mut Case)) -> Case {
    let mut case = Case::new(Problem::Conv(*problem));
    adjust(&mut case);
    let tensors = [
        (Operand::Input, offsets(&problem.input_shape(), &problem.input.strides)),
        (Operand::Weight, offsets(&problem.weight_shape(), &problem.weight.strides)),
        (Operand::Output, offsets(&problem.output_shape(), &problem.output.strides)),
    ];
    let [result, first, second] = match problem.pass {
        ConvPass::Forward => [2, 0, 1],
        ConvPass::InputGrad => [0, 2, 1],
        ConvPass::WeightGrad => [1, 0, 2],
    };
    let [mut a, b] =
        [first, second].map(|index| case.source(tensors[index].0, tensors[index].1.clone()));
    let ((operand, offsets), dtype) = (tensors[result].clone(), problem.numerics.dtype);
    if !problem.prologue.is_plain() {
        let over = (problem.dense_shape(problem.source()), Operand::Prologue as _);
        a = fused(&mut case, &problem.prologue, over, &tensors[first].1, &a);
        a.iter_mut()
            .for_each(|a| *a = Expected::of(Function::Round, &[*a], dtype, case.precision()));
    }

    let filters = problem.groups * problem.out_channels;
    let bias = case.bias(Operand::Bias, problem.has_bias, filters);
    let mut sums: Vec<Expected> =
        (0..offsets.len()).map(|index| bias[index / problem.output_pixels() % filters]).collect();
    let products = products(problem);
    for plane in 0..problem.batch * filters {
        for channel in 0..problem.in_channels {
            let starts = [
                (plane / problem.out_channels * problem.in_channels + channel)
                    * problem.input_pixels(),
                (plane % filters * problem.in_channels + channel) * problem.taps(),
                plane * problem.output_pixels(),
            ];
            for at in &products {
                let index = |tensor: usize| at[tensor].map(|at| starts[tensor] + at);
                let source = index(first).map_or(Expected::default(), |index| a[index]);
                sums[index(result).unwrap()].add(source.times(b[index(second).unwrap()]));
            }
        }
    }
    let over = (problem.dense_shape(operand), Operand::Epilogue as _);
    let results = fused(&mut case, &problem.epilogue, over, &offsets, &sums);
    case.expect(operand, dtype, offsets, results);
    case
}

fn any_axis(longest: usize) -> impl Strategy<Value = Axis> {
    let steps = || select(&[1, 1, 1, 1, 2, 2, 3, 7]);
    let filters = select(&[1, 2, 3, 3, 4, 5, 7]);
    (1..=longest, filters, steps(), select(&[0, 0, 1, 1, 2, 5]), steps()).prop_map(
        |(input, filter, stride, padding, dilation)| {
            let axis = Axis { input, filter, stride, padding, dilation };
            Axis { input: input.max((axis.reach() + 1).saturating_sub(2 * padding)), ..axis }
        },
    )
}

fn any_problem() -> impl Strategy<Value = ConvProblem> {
    let axes = prop_oneof![
        1 => any_axis(150).prop_map(|w| [Axis::UNIT, Axis::UNIT, w]),
        3 => (any_axis(12), any_axis(40)).prop_map(|(h, w)| [Axis::UNIT, h, w]),
        1 => [any_axis(5), any_axis(6), any_axis(9)],
    ];
    let sizes = prop_oneof![
        [1..4usize, 1..4, 1..10, 1..10],
        [1..3usize, 1..2, 1..40, 1..90],
        [1..3usize, 1..2, 1..90, 1..40],
        [1..4usize, 1..40, 1..2, 1..2],
        [1..3usize, 1..20, 1..2, 1..4],
    ];
    let arrangements = prop::array::uniform(Arrangement::any());
    (select(&PASSES), sizes, axes, any_numerics(), any::<bool>(), any_activation(), arrangements)
        .prop_map(|(pass, sizes, axes, numerics, has_bias, activation, arrangements)| {
            let mut problem = ConvProblem { numerics, ..plain(pass, sizes, axes) };
            problem.has_bias = has_bias && pass == ConvPass::Forward;
            if pass != ConvPass::WeightGrad {
                problem.epilogue = LayerSteps { activation, ..Default::default() }.into();
            }
            arranged(problem, arrangements)
        })
        .prop_filter("too slow to check", |problem| {
            let weights: usize = problem.weight_shape().iter().product();
            problem.batch * problem.output_pixels() * weights < 3_000_000
                && problem.span(Operand::Input) < 3_000_000
        })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn matches_float64(problem in any_problem(), threads in 1..5usize, others in small_blocks()) {
        case(&problem, |_| {}).check(threads, &others);
    }

    #[test]
    fn fusions_match_float64(
        problem in any_problem(),
        prologue in prop::option::of(any_fusion(Role::Prologue)),
        epilogue in any_fusion(Role::Epilogue),
        orders in prop::array::uniform(select(vec![Arrangement::contiguous(), Arrangement::channels_last()])),
        others in small_blocks(),
    ) {
        let epilogue = if problem.pass == ConvPass::WeightGrad { problem.epilogue } else { epilogue };
        let problem = ConvProblem { prologue: prologue.unwrap_or_default(), epilogue, ..problem };
        case(&arranged(problem, orders), |_| {}).check(2, &others);
    }

    #[test]
    fn channels_last_depthwise_layers_match_float64(
        problem in any_problem(),
        groups in 2..80usize,
        prologue in prop::option::weighted(0.3, any_fusion(Role::Prologue)),
        epilogue in prop_oneof![any_fusion(Role::Epilogue), Just(Default::default())],
        strays in prop::option::weighted(0.3, any_strays()),
        others in small_blocks(),
    ) {
        prop_assume!(problem.output_pixels() * problem.taps() + problem.input_pixels() < 5000);
        let is_fused = strays.is_none() && problem.pass != ConvPass::WeightGrad;
        let epilogue = if is_fused { epilogue } else { problem.epilogue };
        let prologue = prologue.filter(|_| strays.is_none()).unwrap_or_default();
        let problem =
            ConvProblem { groups, in_channels: 1, out_channels: 1, prologue, epilogue, ..problem };
        let problem = arranged(problem, [Arrangement::channels_last(); 3]);
        case(&problem, |case| case.strays = strays.unwrap_or_default()).check(2, &others);
    }

    #[test]
    fn nan_and_infinity_reach_only_the_sums_that_read_them(problem in any_problem(), strays in any_strays(), others in small_blocks()) {
        case(&problem, |case| case.strays = strays).check(2, &others);
    }
}

#[test]
fn layers_of_several_blocks_match_float64() {
    let square = |axis| [Axis::UNIT, axis, axis];
    let layers = [
        ([2, 1, 70, 150], square(axis(7, 3, 1, 1))),
        ([1, 1, 330, 70], square(axis(15, 1, 2, 0))),
        ([2, 1, 3, 20], square(axis(67, 7, 2, 3))),
        ([1, 1, 3, 40], square(axis(64, 16, 16, 0))),
        ([40, 1, 70, 70], square(axis(6, 3, 1, 1))),
        ([1, 2, 40, 20], square(Axis { dilation: 9, ..axis(40, 3, 1, 9) })),
        ([2, 19, 1, 1], square(axis(57, 3, 1, 1))),
        ([1, 1, 2, 3], [Axis::UNIT, Axis::UNIT, axis(5100, 5000, 1, 0)]),
        ([1, 1, 5, 3], [Axis::UNIT, Axis::UNIT, axis(70_000, 3, 1, 1)]),
        ([1, 1, 2, 2], square(Axis { dilation: 1 << 20, ..axis(3, 3, 1 << 19, 1 << 21) })),
    ];
    for (sizes, axes) in layers {
        for pass in PASSES {
            case(&plain(pass, sizes, axes), |_| {}).check(3, &[]);
        }
    }
}

#[test]
fn wide_and_long_channels_last_depthwise_layers_match_float64() {
    let layers = [
        ([1, 1100, 1, 1], axis(5, 3, 1, 1)),
        ([1, 150, 1, 1], axis(11, 7, 2, 3)),
        ([9, 17, 1, 1], axis(60, 2, 1, 1)),
        // Their lines are long enough for strips, and end inside one.
        ([2, 45, 1, 1], axis(25, 7, 1, 3)),
        ([2, 45, 1, 1], axis(37, 5, 2, 2)),
        ([1, 45, 1, 1], Axis { dilation: 2, ..axis(41, 3, 2, 2) }),
    ];
    for (sizes, axis) in layers {
        for pass in PASSES {
            let problem = plain(pass, sizes, [Axis::UNIT, axis, axis]);
            let problem = arranged(problem, [Arrangement::channels_last(); 3]);
            case(&problem, |case| case.values = [0.5, 1.0]).check(1, &[]);
        }
    }
}

#[test]
fn filters_too_long_for_tables_match_float64() {
    for pass in PASSES {
        let axes = [Axis::UNIT, axis(2, 2, 1, 0), axis(140_000, 140_000, 1, 1)];
        case(&plain(pass, [1; 4], axes), |_| {}).check(2, &[]);
    }
}

#[test]
fn a_long_filter_with_nan_reaches_only_the_sums_that_read_it() {
    let axes = [Axis::UNIT, Axis::UNIT, axis(1200, 1100, 2, 3)];
    let strays = vec![(Operand::Weight, f64::NAN)];
    case(&plain(ConvPass::InputGrad, [1; 4], axes), |case| case.strays = strays).check(1, &[]);
}

#[test]
fn error_does_not_grow_with_the_length_of_a_sum() {
    let problem = plain(
        ConvPass::WeightGrad,
        [40, 1, 1, 1],
        [Axis::UNIT, axis(300, 1, 1, 0), axis(200, 2, 1, 0)],
    );
    case(&problem, |case| case.values = [0.5, 1.0]).check(1, &[]);
}

#[test]
fn bits_do_not_depend_on_which_thread_takes_a_task() {
    let backend = CpuBackend::new();
    for pass in PASSES {
        let problem =
            plain(pass, [24, 1, 6, 16], [Axis::UNIT, axis(14, 5, 1, 0), axis(14, 5, 1, 0)]);
        let mut case = case(&problem, |_| {});
        for config in backend.candidates(&Problem::Conv(problem), Sizes::Fixed) {
            let mut run = || case.run(&backend, &config, &StdHost::new(4)).unwrap();
            let first = run();
            assert!((0..5).all(|_| run() == first), "{pass:?} with {config:?}");
        }
    }
}

#[test]
fn scratch_does_not_grow_with_the_batch() {
    let (backend, host) = (CpuBackend::new(), StdHost::new(1).with_workspace_limit(2 << 20));
    for pass in PASSES {
        // Each image tensor takes more than the limit.
        let problem =
            plain(pass, [300, 1, 2, 2], [Axis::UNIT, axis(32, 3, 1, 1), axis(32, 3, 1, 1)]);
        let mut case = case(&problem, |_| {});
        for config in backend.candidates(&Problem::Conv(problem), Sizes::Fixed) {
            case.run(&backend, &config, &host).unwrap();
        }
    }
}
