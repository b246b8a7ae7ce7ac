//! Naiad's layers beside `tch`'s, from the same seed.

use naiad::Activation;
use naiad::nn::{ConvConfig, GatedMlpConfig, LinearConfig};
use tch::kind::{DOUBLE_CPU, FLOAT_CPU};
use tch::nn::{Init, Module, PaddingMode, Path, VarStore};
use tch::{Device, Tensor};

use crate::reference::{Graph, activate, devices, seeded};

/// Runs a new layer in float64. Also returns the names of its variables.
fn run<M: Module>(
    layer: impl Fn(Path) -> M,
    shape: &[i64],
    device: Device,
) -> (Vec<String>, Graph) {
    let mut store = VarStore::new(Device::Cpu);
    let (layer, x) = seeded(0, || (layer(store.root()), Tensor::randn(shape, DOUBLE_CPU)));
    store.double();
    store.set_device(device);
    let mut variables = Vec::from_iter(store.variables());
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    let (names, mut inputs): (_, Vec<_>) = variables.into_iter().unzip();
    let x = x.to(device).requires_grad_(true);
    let output = layer.forward(&x);
    inputs.push(x);
    (names, Graph { output, inputs })
}

fn assert_same<A: Module, B: Module>(
    shape: &[i64],
    ours: impl Fn(Path) -> A,
    theirs: impl Fn(Path) -> B,
) {
    for device in devices() {
        let (names, actual) = run(&ours, shape, device);
        let (expected_names, expected) = run(&theirs, shape, Device::Cpu);
        assert_eq!(names, expected_names);
        actual.assert_matches(&expected, [1e-13; 2], &format!("{names:?} on {device:?}"));
    }
}

#[test]
fn conv2d_is_tchs_with_every_option() {
    use PaddingMode::{Circular, Reflect, Replicate, Zeros};
    for (padding_mode, bias) in
        [(Zeros, true), (Reflect, false), (Replicate, true), (Circular, true)]
    {
        let bs_init = Init::Uniform { lo: -1.0, up: 1.0 };
        let config =
            ConvConfig { stride: 2, padding: 1, dilation: 3, groups: 4, ..Default::default() };
        let config = ConvConfig { padding_mode, bias, bs_init, ..config };
        assert_same(
            &[2, 8, 11, 14],
            |path| naiad::nn::conv2d(path, 8, 12, 3, config),
            |path| tch::nn::conv2d(path, 8, 12, 3, config),
        );
    }
}

#[test]
fn conv2d_takes_one_image_and_an_activation() {
    let config = ConvConfig::default();
    assert_same(
        &[3, 9, 7],
        |path| naiad::nn::conv2d(path, 3, 5, 2, config).with_activation(Activation::Relu),
        |path| tch::nn::seq().add(tch::nn::conv2d(path, 3, 5, 2, config)).add_fn(Tensor::relu),
    );
}

#[test]
fn conv2d_reports_padding_that_the_image_cannot_supply() {
    let store = VarStore::new(Device::Cpu);
    let padding_mode = PaddingMode::Reflect;
    let config = ConvConfig { padding: 4, padding_mode, ..Default::default() };
    let layer = seeded(0, || naiad::nn::conv2d(store.root(), 1, 1, 3, config));
    let message = layer.f_forward(&Tensor::ones([1, 1, 3, 3], FLOAT_CPU)).unwrap_err().to_string();
    assert!(message.starts_with("conv2d: cannot pad the input by 4"), "{message}");
    assert_eq!(message.lines().count(), 1, "{message}");
}

#[test]
fn linear_is_tchs() {
    for (bias, activation) in [(false, Activation::Identity), (true, Activation::Gelu)] {
        let config = LinearConfig { bias, ..Default::default() };
        assert_same(
            &[2, 5, 19],
            |path| naiad::nn::linear(path, 19, 23, config).with_activation(activation),
            |path| {
                let layer = tch::nn::linear(path, 19, 23, config);
                tch::nn::func(move |x| activate(&x.apply(&layer), activation))
            },
        );
    }
}

#[test]
fn gated_mlp_is_three_linear_layers() {
    let with_bias = GatedMlpConfig { activation: Activation::GeluTanh, bias: true };
    for (config, activation, bias) in [
        (GatedMlpConfig::default(), Activation::Silu, false),
        (with_bias, Activation::GeluTanh, true),
    ] {
        let unfused = |path: Path| {
            let config = LinearConfig { bias, ..Default::default() };
            let gate = tch::nn::linear(&path / "gate_proj", 19, 50, config);
            let up = tch::nn::linear(&path / "up_proj", 19, 50, config);
            let down = tch::nn::linear(&path / "down_proj", 50, 19, config);
            tch::nn::func(move |x| {
                (activate(&x.apply(&gate), activation) * x.apply(&up)).apply(&down)
            })
        };
        assert_same(&[2, 5, 19], |path| naiad::nn::gated_mlp(path, 19, 50, config), unfused);
    }
}

#[test]
#[should_panic(expected = "triton::linear")]
fn bad_input_is_an_error_from_f_forward_and_a_panic_from_forward() {
    let store = VarStore::new(Device::Cpu);
    let layer = seeded(0, || naiad::nn::linear(store.root(), 3, 4, Default::default()));
    let x = Tensor::ones([2, 5], FLOAT_CPU);
    assert!(layer.f_forward(&x).is_err());
    let _ = layer.forward(&x);
}
