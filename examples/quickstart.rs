//! Trains a small network to tell rows from columns, saves it as TorchScript, and loads it back.
//! It needs only the crates `naiad` and `tch`.

use std::error::Error;
use std::{env, fs, process};

use naiad::{Activation, nn};
use tch::nn::{Adam, Module, OptimizerConfig, VarStore, seq};
use tch::{CModule, Device, Kind, Tensor};

/// Noisy 8x8 images of stripes, labelled 1 where the stripes run across.
fn stripes(count: i64, device: Device) -> (Tensor, Tensor) {
    let labels = Tensor::randint(2, [count], (Kind::Int64, device));
    let down = Tensor::randn([count, 1, 1, 8], (Kind::Float, device)).repeat([1, 1, 8, 1]);
    let images = down.transpose(2, 3).where_self(&labels.eq(1).view([count, 1, 1, 1]), &down);
    (&images + images.randn_like() * 0.1, labels)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::cuda_if_available();
    naiad::init()?;
    tch::manual_seed(0);

    let mut variables = VarStore::new(device);
    let root = variables.root();
    let conv = nn::conv2d(&root / "conv", 1, 16, 3, Default::default());
    let model = seq()
        .add(conv.with_activation(Activation::Relu))
        .add_fn(|x| x.amax([2, 3], false))
        .add(nn::gated_mlp(&root / "mlp", 16, 48, Default::default()))
        .add(nn::linear(&root / "head", 16, 2, Default::default()));

    let mut optimizer = Adam::default().build(&variables, 1e-2)?;
    for _ in 0..200 {
        let (images, labels) = stripes(64, device);
        optimizer.backward_step(&model.forward(&images).cross_entropy_for_logits(&labels));
    }

    variables.freeze();
    let path = env::temp_dir().join(format!("naiad-stripes-{}.pt", process::id()));
    let mut forward = |inputs: &[Tensor]| vec![model.forward(&inputs[0])];
    let example = [stripes(64, device).0];
    CModule::create_by_tracing("Stripes", "forward", &example, &mut forward)?.save(&path)?;
    let loaded = CModule::load(&path)?;
    fs::remove_file(path)?;

    let (images, labels) = stripes(1000, device);
    let accuracy = loaded.forward_ts(&[images])?.accuracy_for_logits(&labels).double_value(&[]);
    println!("Trained on {device:?}. Loaded from TorchScript, its accuracy is {accuracy:.3}");
    if accuracy > 0.95 { Ok(()) } else { Err("the model did not learn".into()) }
}
