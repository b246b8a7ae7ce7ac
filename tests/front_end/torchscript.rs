//! TorchScript files that use the operators, loaded with `tch::CModule`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use tch::kind::FLOAT_CPU;
use tch::nn::{Module, VarStore};
use tch::{CModule, Device, Kind, Tensor};
use tempfile::TempDir;

use crate::reference::{Graph, assert_close, devices, seeded, tolerance};

/// `NAIAD_LIBRARY`, or else the library that Cargo built beside this test.
fn library() -> PathBuf {
    let beside_this_test = || env::current_exe().unwrap().with_file_name("libnaiad.so");
    env::var_os("NAIAD_LIBRARY").map_or_else(beside_this_test, PathBuf::from)
}

#[test]
fn the_library_may_be_loaded_beside_the_linked_copy() {
    naiad::init().unwrap();
    // SAFETY: loading only registers the operators, or finds them registered. It is never unloaded.
    std::mem::forget(unsafe { libloading::Library::new(library()) }.unwrap());
    let ones = Tensor::ones([2, 3], FLOAT_CPU);
    let product = naiad::linear(&ones, &ones, None, naiad::Activation::Identity).unwrap();
    assert_eq!(product, Tensor::full([2, 2], 3, FLOAT_CPU));
}

fn save_models(folder: &Path) {
    // `torch.jit.script` reads its source from a file.
    let script = folder.join("save_models.py");
    std::fs::write(&script, include_str!("save_models.py")).unwrap();
    let python = Command::new("python3").arg(script).arg(library()).arg(folder).output();
    let python = python.expect("this test needs `python3`, with torch, on PATH");
    assert!(python.status.success(), "{}", String::from_utf8_lossy(&python.stderr));
}

fn load(path: PathBuf, kind: Kind, device: Device) -> CModule {
    let mut module = CModule::load(path).unwrap();
    module.to(device, kind, false);
    module
}

fn run(module: &CModule, x: Tensor) -> Graph {
    let x = x.detach().requires_grad_(true);
    let output = module.forward_ts(&[&x]).unwrap();
    let parameters = module.named_parameters().unwrap().into_iter().map(|(_, value)| value);
    Graph { output, inputs: parameters.chain([x]).collect() }
}

#[test]
fn models_saved_by_python_run_forward_and_backward() {
    let folder = TempDir::new().unwrap();
    save_models(folder.path());
    naiad::init().unwrap();
    let reference = load(folder.path().join("reference.pt"), Kind::Double, Device::Cpu);
    for device in devices() {
        // Errors add up along a chain of TF32 convolutions, so a GPU is checked in float64.
        let kind = if device.is_cuda() { Kind::Double } else { Kind::Float };
        for name in ["scripted.pt", "traced.pt"] {
            let module = load(folder.path().join(name), kind, device);
            // TorchScript profiles a graph's first runs, and then optimises it.
            for round in 0..4 {
                let x = seeded(round, || Tensor::randn([4, 3, 12, 12], FLOAT_CPU));
                run(&module, x.to(device).to_kind(kind)).assert_matches(
                    &run(&reference, x.to_kind(Kind::Double)),
                    [tolerance(kind, device, false); 2],
                    &format!("{name} on {device:?}, round {round}"),
                );
            }
        }
    }
}

#[test]
fn a_model_traced_in_rust_records_the_operators() {
    let mut store = VarStore::new(Device::Cpu);
    let (mlp, example, x) = seeded(0, || {
        let mlp = naiad::nn::gated_mlp(store.root(), 19, 50, Default::default());
        (mlp, Tensor::randn([2, 19], FLOAT_CPU), Tensor::randn([7, 19], FLOAT_CPU))
    });
    store.freeze();
    let mut forward = |inputs: &[Tensor]| vec![mlp.forward(&inputs[0])];
    let traced = CModule::create_by_tracing("Mlp", "forward", &[example], &mut forward).unwrap();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("mlp.pt");
    traced.save(&path).unwrap();
    assert_close(&CModule::load(path).unwrap().forward(&x), &mlp.forward(&x), 1e-5, "the trace");
}
