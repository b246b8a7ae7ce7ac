//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use tch::{Cuda, Device};

use crate::download::MIRRORS;

/// Trains LeNet-5 on MNIST, with Naiad's convolutions and linear layers.
#[derive(Debug, Parser)]
#[command(name = "lenet")]
pub struct Options {
    /// A folder with MNIST's IDX files, gzipped or not [default: a built-in sample]
    #[arg(long, value_name = "DIR", default_value_if("download", "true", "data"))]
    pub data: Option<PathBuf>,

    /// Fetch and check the full set, into --data or else ./data
    #[arg(long)]
    pub download: bool,

    /// Where --download looks; may be repeated
    #[arg(long = "mirror", value_name = "URL", requires = "download", default_values = MIRRORS)]
    pub mirrors: Vec<String>,

    /// cpu, cuda, cuda:N, or auto for a GPU if there is one
    #[arg(long, default_value = "auto", value_parser = parse_device)]
    pub device: Device,

    /// Passes over the training set
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub epochs: u32,

    /// Decides the initial weights and the order of the batches
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u32,

    /// Save the weights: as safetensors if FILE ends in .safetensors, else as a libtorch archive
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// Whose convolutions and linear layers to run
    #[arg(long, value_enum, default_value_t = Layers::Naiad)]
    pub layers: Layers,

    /// Time the kernels for each shape, and keep the fastest; with tch's layers, cuDNN does so
    #[arg(long)]
    pub tune: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Layers {
    Naiad,
    Tch,
}

fn parse_device(name: &str) -> Result<Device> {
    let index = match name {
        "auto" => return Ok(Device::cuda_if_available()),
        "cpu" => return Ok(Device::Cpu),
        "cuda" => Some(0),
        _ => name.strip_prefix("cuda:").and_then(|index| index.parse().ok()),
    };
    let index = index.context("expected auto, cpu, cuda or cuda:N")?;
    let count = Cuda::device_count() as usize;
    ensure!(index < count, "there is no such GPU: libtorch finds {count}");
    Ok(Device::Cuda(index))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::assert_fails_with;

    fn parse(flags: &str) -> Result<Options> {
        Ok(Options::try_parse_from(["lenet"].into_iter().chain(flags.split_whitespace()))?)
    }

    #[test]
    fn only_a_download_has_a_default_folder() {
        assert_eq!(parse("").unwrap().data, None);
        assert_eq!(parse("--download").unwrap().data, Some("data".into()));
        assert_eq!(parse("--download --data digits").unwrap().data, Some("digits".into()));
    }

    #[test]
    fn a_mirror_replaces_the_default_ones() {
        assert_eq!(parse("--download --mirror here").unwrap().mirrors, ["here"]);
    }

    #[test]
    fn bad_flags_are_explained() {
        assert_fails_with(parse("--device tpu"), &["tpu", "expected auto, cpu, cuda or cuda:N"]);
        assert_fails_with(parse("--device cuda:999"), &["cuda:999", "no such GPU"]);
        assert_fails_with(parse("--epochs 0"), &["--epochs"]);
        assert_fails_with(parse("--mirror here"), &["--download"]);
    }
}
