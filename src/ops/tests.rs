//! Properties of the checks: they accept what is valid, and let nothing through that a kernel could
//! not take. In a debug build overflow panics, so hostile sizes test the arithmetic too.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Job, conv, matmul};
use crate::Error;
use crate::bridge::ffi::*;
use crate::problem::{Operand, Problem};

const SETTINGS: Settings = Settings { tf32: false, deterministic: false, tune: false, stream: 0 };
const PASSES: [Pass; 3] = [Pass::Forward, Pass::InputGrad, Pass::WeightGrad];
const ELEMENT_BYTES: usize = 4;

const ABSENT: TensorView = TensorView {
    present: false,
    sizes: &[],
    strides: &[],
    data: 0,
    capacity: 0,
    element_type: ElementType::Float32,
    element_name: "",
    device: DeviceKind::Cpu,
    device_index: 0,
    channels_last: false,
};

/// A float32 tensor with no data.
#[derive(Debug, Clone)]
struct Tensor {
    sizes: Vec<i64>,
    strides: Vec<i64>,
    capacity: usize,
}

impl Tensor {
    fn dense(sizes: &[i64]) -> Self {
        let count = |sizes: &[i64]| sizes.iter().fold(1i64, |n, &size| n.saturating_mul(size));
        let strides = (1..=sizes.len()).map(|next| count(&sizes[next..])).collect();
        let capacity = (count(sizes) as usize).saturating_mul(ELEMENT_BYTES).min(1 << 47);
        Self { sizes: sizes.to_vec(), strides, capacity }
    }

    fn view(&self) -> TensorView<'_> {
        let Self { sizes, strides, capacity } = self;
        TensorView { present: true, sizes, strides, data: 256, capacity: *capacity, ..ABSENT }
    }

    fn holds(&self, elements: usize) -> bool {
        elements.checked_mul(ELEMENT_BYTES).is_some_and(|bytes| bytes <= self.capacity)
    }
}

/// The input, the weight, the output and the bias, and a convolution's numbers.
#[derive(Debug, Clone)]
struct Layer {
    tensors: [Tensor; 4],
    stride: Vec<i64>,
    padding: Vec<i64>,
    dilation: Vec<i64>,
    groups: i64,
}

impl Layer {
    fn computed(pass: Pass) -> usize {
        [Pass::InputGrad, Pass::WeightGrad, Pass::Forward].iter().position(|&p| p == pass).unwrap()
    }

    /// As the shim passes them: the result only once it is allocated, and a bias only forward.
    fn views(&self, pass: Pass, allocated: bool) -> [TensorView<'_>; 4] {
        std::array::from_fn(|index| {
            let is_absent = match index {
                3 => pass != Pass::Forward,
                _ => index == Self::computed(pass) && !allocated,
            };
            if is_absent { ABSENT } else { self.tensors[index].view() }
        })
    }

    fn conv(&self, pass: Pass, allocated: bool) -> ConvCall<'_> {
        let [input, weight, output, bias] = self.views(pass, allocated);
        let result = &self.tensors[Self::computed(pass)];
        ConvCall {
            pass,
            original: false,
            symbolic: false,
            input,
            weight,
            output,
            bias,
            result_size: if pass == Pass::Forward { &[] } else { &result.sizes },
            stride: &self.stride,
            padding: &self.padding,
            dilation: &self.dilation,
            groups: self.groups,
            activation: b"identity",
        }
    }

    fn matmul(&self, pass: Pass, allocated: bool) -> MatmulCall<'_> {
        let [input, weight, output, bias] = self.views(pass, allocated);
        MatmulCall {
            pass,
            gated: false,
            symbolic: false,
            input,
            weight,
            output,
            bias,
            up_weight: ABSENT,
            up_bias: ABSENT,
            pre_activation: ABSENT,
            up: ABSENT,
            activation: b"identity",
        }
    }

    /// Replaces one number, or with `None` drops it. Sizes and strides are never negative.
    fn spoil(&mut self, place: prop::sample::Index, value: Option<i64>) {
        let mut groups = vec![self.groups];
        let mut lists = vec![&mut self.stride, &mut self.padding, &mut self.dilation, &mut groups];
        let numbers = lists.len();
        lists.extend(self.tensors.iter_mut().flat_map(|it| [&mut it.sizes, &mut it.strides]));
        let places =
            lists.iter().enumerate().flat_map(|(i, list)| (0..list.len()).map(move |j| (i, j)));
        let places: Vec<_> = places.collect();
        let &(list, index) = place.get(&places);
        match value {
            Some(value) if list < numbers => lists[list][index] = value,
            Some(value) => lists[list][index] = value.saturating_abs(),
            None => drop(lists[list].remove(index)),
        }
        self.groups = groups.first().copied().unwrap_or(self.groups);
        for Tensor { sizes, strides, .. } in &mut self.tensors {
            sizes.truncate(strides.len());
            strides.truncate(sizes.len());
        }
    }

    /// Gives the result the shape that the shim would, in arithmetic that cannot overflow.
    fn allocate_conv(&mut self, pass: Pass) {
        let [input, weight, ..] = self.tensors.each_ref().map(|tensor| &tensor.sizes);
        let image = (2..input.len()).map(|dim| {
            let on_axis = |list: &[i64]| i128::from(list[(dim - 2).min(list.len() - 1)]);
            let reach = i128::from(weight[dim] - 1) * on_axis(&self.dilation);
            let padded = i128::from(input[dim]) + 2 * on_axis(&self.padding);
            i64::try_from((padded - reach - 1) / on_axis(&self.stride) + 1).unwrap()
        });
        let shape = match pass {
            Pass::Forward => [input[0], weight[0]].into_iter().chain(image).collect(),
            _ => self.tensors[Self::computed(pass)].sizes.clone(),
        };
        self.tensors[Self::computed(pass)] = Tensor::dense(&shape);
    }

    fn allocate_matmul(&mut self, pass: Pass) {
        let [x, weight, output, _] = self.tensors.each_ref().map(|tensor| &tensor.sizes[..]);
        let with_last = |sizes: &[i64], last| [&sizes[..sizes.len() - 1], &[last]].concat();
        self.tensors[Self::computed(pass)] = Tensor::dense(&match pass {
            Pass::Forward => with_last(x, weight[0]),
            Pass::InputGrad => with_last(output, weight[1]),
            _ => vec![output[output.len() - 1], x[x.len() - 1]],
        });
    }
}

/// Made from the output's size, so that the check's formula is not used to test itself.
fn convolutions() -> impl Strategy<Value = Layer> {
    let axis = (1..6i64, 1..5i64, 1..4i64, 0..4i64, 1..4i64, 0..3i64).prop_map(
        |(output, filter, stride, padding, dilation, unread)| {
            let padded = (output - 1) * stride + (filter - 1) * dilation + 1 + unread % stride;
            let padding = padding.min((padded - 1) / 2);
            [padded - 2 * padding, filter, output, stride, padding, dilation]
        },
    );
    (prop::collection::vec(axis, 1..=3), [1..5i64, 1..4, 1..5, 1..5]).prop_map(
        |(axes, [batch, groups, inputs, outputs])| {
            let each = |field: usize| axes.iter().map(|axis| axis[field]).collect::<Vec<_>>();
            let tensor =
                |outer: [i64; 2], field| Tensor::dense(&[&outer, &each(field)[..]].concat());
            let tensors = [
                tensor([batch, groups * inputs], 0),
                tensor([groups * outputs, inputs], 1),
                tensor([batch, groups * outputs], 2),
                Tensor::dense(&[groups * outputs]),
            ];
            Layer { tensors, stride: each(3), padding: each(4), dilation: each(5), groups }
        },
    )
}

fn products() -> impl Strategy<Value = Layer> {
    (prop::collection::vec(1..5i64, 0..3), 1..9i64, 1..9i64).prop_map(|(rows, columns, depth)| {
        let tensor = |last| Tensor::dense(&[&rows[..], &[last]].concat());
        let (weight, bias) = (Tensor::dense(&[columns, depth]), Tensor::dense(&[columns]));
        let tensors = [tensor(depth), weight, tensor(columns), bias];
        Layer { tensors, stride: vec![], padding: vec![], dilation: vec![], groups: 1 }
    })
}

fn faults() -> impl Strategy<Value = Vec<(prop::sample::Index, Option<i64>)>> {
    let edges = vec![1 << 15, 1 << 30, 1 << 31, 1 << 32, 1 << 40, 1 << 62, i64::MAX];
    let edge = (prop::sample::select(edges), 0..2i64).prop_map(|(edge, below)| edge - below);
    let value = prop_oneof![-1..8i64, edge, Just(i64::MIN)];
    prop::collection::vec((any::<prop::sample::Index>(), prop::option::weighted(0.9, value)), 1..4)
}

/// The elements that a kernel may touch in each of the layer's tensors.
fn spans(job: &Job, pass: Pass) -> [usize; 4] {
    use Operand::*;
    match job.problem {
        Problem::Conv(conv) => [Input, Weight, Output, Bias].map(|operand| conv.span(operand)),
        Problem::Matmul(matmul) => match pass {
            Pass::Forward => [Input, Weight, Output, Bias],
            Pass::InputGrad => [Output, Weight, Input, Bias],
            _ => [Weight, Output, Input, Bias],
        }
        .map(|operand| matmul.span(operand)),
        Problem::EpilogueGrad(_) => unreachable!("no layer gives one"),
    }
}

fn assert_fits(job: &Job, layer: &Layer, pass: Pass) {
    for (tensor, span) in layer.tensors.iter().zip(spans(job, pass)) {
        assert!(tensor.holds(span), "{span} elements of {tensor:?} in {:?}", job.problem);
    }
}

fn assert_exact(job: &Job, layer: &Layer, pass: Pass) {
    let mut elements = layer.tensors.each_ref().map(|tensor| tensor.capacity / ELEMENT_BYTES);
    elements[3] *= usize::from(pass == Pass::Forward);
    assert_eq!(spans(job, pass), elements);
}

fn needs_kernel(verdict: crate::Result<Verdict>) -> bool {
    match verdict {
        Ok(verdict) => verdict.work == Work::Kernel,
        Err(Error::Argument { .. }) => false,
        Err(other) => panic!("a refusal must name an argument: {other}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_valid_convolution_is_accepted_whole(layer in convolutions()) {
        for pass in PASSES {
            prop_assert!(needs_kernel(conv::check(&layer.conv(pass, false))));
            assert_exact(&conv::job(&layer.conv(pass, true), &SETTINGS)?, &layer, pass);
        }
    }

    #[test]
    fn a_valid_product_is_accepted_whole(layer in products()) {
        for pass in PASSES {
            prop_assert!(needs_kernel(matmul::check(&layer.matmul(pass, false))));
            assert_exact(&matmul::job(&layer.matmul(pass, true), &SETTINGS)?, &layer, pass);
        }
    }

    #[test]
    fn a_gradient_of_another_shape_is_refused(
        mut layer in convolutions(),
        dimension: prop::sample::Index,
        change in prop_oneof![Just(-1), Just(1)],
    ) {
        let mut sizes = layer.tensors[2].sizes.clone();
        *dimension.get_mut(&mut sizes) += change;
        layer.tensors[2] = Tensor::dense(&sizes);
        for pass in [Pass::InputGrad, Pass::WeightGrad] {
            prop_assert!(conv::check(&layer.conv(pass, false)).is_err());
        }
    }

    #[test]
    fn a_spoilt_convolution_is_refused_or_fits(mut layer in convolutions(), faults in faults()) {
        faults.into_iter().for_each(|(place, value)| layer.spoil(place, value));
        for pass in PASSES {
            if needs_kernel(conv::check(&layer.conv(pass, false))) {
                let mut layer = layer.clone();
                layer.allocate_conv(pass);
                assert_fits(&conv::job(&layer.conv(pass, true), &SETTINGS)?, &layer, pass);
            }
        }
    }

    #[test]
    fn a_spoilt_product_is_refused_or_fits(mut layer in products(), faults in faults()) {
        faults.into_iter().for_each(|(place, value)| layer.spoil(place, value));
        for pass in PASSES {
            if needs_kernel(matmul::check(&layer.matmul(pass, false))) {
                let mut layer = layer.clone();
                layer.allocate_matmul(pass);
                for uneven in layer.tensors.iter_mut().filter(|it| it.view().row_stride().is_none()) {
                    *uneven = Tensor::dense(&uneven.sizes);
                }
                assert_fits(&matmul::job(&layer.matmul(pass, true), &SETTINGS)?, &layer, pass);
            }
        }
    }
}
