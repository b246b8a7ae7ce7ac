//! Trains LeNet-5 on MNIST, with Naiad's convolutions and linear layers.
//!
//! ```sh
//! cargo run --release --example lenet -- --help
//! ```

mod download;
#[cfg(test)]
mod fixtures;
mod idx;
mod mnist;
mod model;
mod options;
mod progress;
mod train;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::download::{DIGESTS, Downloader};
use crate::mnist::Mnist;
use crate::options::{Layers, Options};
use crate::train::Trainer;

fn main() -> ExitCode {
    match run(&Options::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    naiad::init()?;
    let cannot_save = |path: &Path| format!("cannot save to {}", path.display());
    if let Some(path) = &options.save {
        check_writable(path).with_context(|| cannot_save(path))?;
    }
    let data = load(options, out)?;

    let (model, layers): (fn(&tch::nn::Path) -> _, _) = match options.layers {
        Layers::Naiad => (model::on_naiad, "Naiad's"),
        Layers::Tch => (model::on_tch, "tch's"),
    };
    writeln!(out, "Training LeNet-5 on {:?} with {layers} layers", options.device)?;
    tch::Cuda::cudnn_set_benchmark(options.tune);
    let mut trainer = Trainer::new(model, &data, options.device, options.seed.into())?;
    let start = Instant::now();
    let mut first_epoch = None;
    for epoch in 1..=options.epochs {
        let loss = trainer.train_epoch(epoch);
        let accuracy = trainer.test_accuracy();
        writeln!(out, "Epoch {epoch}: loss={loss:.4}, test_acc={accuracy:.4}")?;
        first_epoch.get_or_insert(start.elapsed());
    }
    // The first epoch also loads libraries and compiles the kernels that are not in the cache.
    let [total, first] =
        [start.elapsed(), first_epoch.unwrap_or_default()].map(|t| t.as_secs_f64());
    writeln!(out, "Total training time: {total:.2} s (first epoch: {first:.2} s)")?;

    if let Some(path) = &options.save {
        // Saved from the CPU, the weights load on a machine with no GPU.
        trainer.variables.set_device(tch::Device::Cpu);
        trainer.variables.save(path).with_context(|| cannot_save(path))?;
        writeln!(out, "Saved the model to {}", path.display())?;
    }
    Ok(())
}

fn load(options: &Options, out: &mut impl Write) -> Result<Mnist> {
    let (data, source) = match &options.data {
        Some(root) => {
            if options.download {
                let proxy = ureq::Proxy::try_from_env();
                Downloader::new(options.mirrors.clone(), proxy).complete(root, DIGESTS)?;
            }
            (Mnist::load(root)?, root.display().to_string())
        }
        None => (Mnist::sample()?, "a built-in sample of MNIST (LeCun, Cortes and Burges)".into()),
    };
    let (train, test) = (data.train.labels.len(), data.test.labels.len());
    writeln!(out, "Using {train} training and {test} test digits from {source}")?;
    if options.data.is_none() {
        writeln!(out, "For the full set, pass --download or --data DIR")?;
    }
    Ok(data)
}

/// Finds out before training, and without touching the file, whether saving would fail.
fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "it is a folder");
    let path = std::path::absolute(path)?;
    tempfile::tempfile_in(path.parent().context("it has no folder")?)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::fixtures::assert_fails_with;

    fn lenet(flags: &[&str]) -> Result<String> {
        let mut out = Vec::new();
        run(&Options::try_parse_from([&["lenet"], flags].concat())?, &mut out)?;
        Ok(String::from_utf8(out)?)
    }

    /// The loss and the accuracy of each epoch.
    fn epochs(report: &str) -> Vec<[f64; 2]> {
        let lines = report.lines().filter(|line| line.starts_with("Epoch"));
        let figures = lines.zip(1..).map(|(line, epoch)| {
            let figures = line.strip_prefix(&format!("Epoch {epoch}: loss=")).unwrap();
            <[_; 2]>::from(figures.split_once(", test_acc=").unwrap()).map(|figure| {
                assert_eq!(figure.len(), "0.1234".len(), "{line}");
                figure.parse().unwrap()
            })
        });
        figures.collect()
    }

    // One test, as runs on several threads would share libtorch's random generator.
    #[test]
    fn learns_the_sample_as_tch_does_and_saves_the_model() {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("lenet.safetensors");
        let report = lenet(&["--epochs", "2", "--save", path.to_str().unwrap()]).unwrap();
        assert!(report.contains("6000 training and 1000 test digits from a built-in sample"));
        assert!(report.contains("Total training time"));

        let ours = epochs(&report);
        let theirs = epochs(&lenet(&["--epochs", "2", "--layers", "tch"]).unwrap());
        assert_eq!((ours.len(), theirs.len()), (2, 2));
        for (ours, theirs) in ours.as_flattened().iter().zip(theirs.as_flattened()) {
            assert!((ours - theirs).abs() < 0.01, "{ours} with Naiad, {theirs} with tch");
        }
        let accuracy = ours[1][1];
        assert!(accuracy > 0.85, "{report}");

        let data = Mnist::sample().unwrap();
        let mut reloaded = Trainer::new(model::on_tch, &data, tch::Device::Cpu, 1).unwrap();
        reloaded.variables.load(path).unwrap();
        assert!((reloaded.test_accuracy() - accuracy).abs() < 0.003);
    }

    #[test]
    fn a_bad_destination_is_refused_before_anything_else() {
        let folder = TempDir::new().unwrap();
        for path in [folder.path().to_owned(), folder.path().join("missing/lenet.safetensors")] {
            let path = path.to_str().unwrap();
            let result = lenet(&["--data", "nowhere", "--save", path]);
            assert_fails_with(result, &["cannot save to", path]);
        }
    }
}
