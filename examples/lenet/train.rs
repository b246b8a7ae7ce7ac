//! The training loop. The data and the running sums stay on the device, so the host waits for a GPU
//! only at the end of an epoch.

use anyhow::Result;
use tch::nn::{Adam, Module, Optimizer, OptimizerConfig, Path, Sequential, VarStore};
use tch::{Device, Kind, Tensor};

use crate::mnist::{Digits, Mnist, SIDE};
use crate::progress;

const TRAIN_BATCH: i64 = 128;
const TEST_BATCH: i64 = 256;
const LEARNING_RATE: f64 = 1e-3;
/// The zeros on each side that make an image 32x32.
const MARGIN: i64 = 2;

struct Examples {
    /// `[count, 1, 32, 32]`, from 0 to 1.
    images: Tensor,
    labels: Tensor,
    count: i64,
}

impl Examples {
    fn new(digits: &Digits, device: Device) -> Result<Self> {
        let (count, side) = (digits.labels.len() as i64, SIDE as i64);
        let pixels = Tensor::from_slice(&digits.pixels).f_to(device)?.view([count, 1, side, side]);
        Ok(Self {
            images: pixels.f_constant_pad_nd([MARGIN; 4])?.f_div_scalar(255.0)?,
            labels: Tensor::from_slice(&digits.labels).f_to(device)?.to_kind(Kind::Int64),
            count,
        })
    }
}

pub struct Trainer {
    pub variables: VarStore,
    model: Sequential,
    optimizer: Optimizer,
    train: Examples,
    test: Examples,
}

impl Trainer {
    /// Random numbers are drawn on the CPU, so that a seed means the same on every device.
    pub fn new(
        model: fn(&Path) -> Sequential,
        data: &Mnist,
        device: Device,
        seed: i64,
    ) -> Result<Self> {
        tch::manual_seed(seed);
        let mut variables = VarStore::new(Device::Cpu);
        let model = model(&variables.root());
        let (train, test) =
            (Examples::new(&data.train, device)?, Examples::new(&data.test, device)?);
        variables.set_device(device);
        let optimizer = Adam::default().build(&variables, LEARNING_RATE)?;
        Ok(Self { variables, model, optimizer, train, test })
    }

    /// Takes one shuffled pass over the training set, and returns the mean of the batches' losses.
    pub fn train_epoch(&mut self, epoch: u32) -> f64 {
        let Examples { images, labels, count } = &self.train;
        let device = images.device();
        let order = Tensor::randperm(*count, (Kind::Int64, Device::Cpu)).to(device);
        let batches = order.split(TRAIN_BATCH, 0);
        let mut total_loss = Tensor::zeros([], (Kind::Float, device));
        for batch in progress::batches(epoch, batches.len()).wrap_iter(batches.iter()) {
            let logits = self.model.forward(&images.index_select(0, batch));
            let loss = logits.cross_entropy_for_logits(&labels.index_select(0, batch));
            self.optimizer.backward_step(&loss);
            total_loss += loss.detach();
        }
        total_loss.double_value(&[]) / batches.len() as f64
    }

    /// The share of the test set that the model classifies correctly.
    pub fn test_accuracy(&self) -> f64 {
        let _no_grad = tch::no_grad_guard();
        let Examples { images, labels, count } = &self.test;
        let batches = images.split(TEST_BATCH, 0);
        let logits: Vec<_> = batches.iter().map(|batch| self.model.forward(batch)).collect();
        let is_right = Tensor::cat(&logits, 0).argmax(1, false).eq_tensor(labels);
        is_right.sum(Kind::Int64).int64_value(&[]) as f64 / *count as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_scaled_and_padded() {
        let digits = Digits { pixels: vec![255; SIDE * SIDE], labels: vec![7] };
        let Examples { images, labels, .. } = Examples::new(&digits, Device::Cpu).unwrap();
        let expected = Tensor::zeros([1, 1, 32, 32], (Kind::Float, Device::Cpu));
        let _ = expected.narrow(2, 2, 28).narrow(3, 2, 28).fill_(1.0);
        assert_eq!(images, expected);
        assert_eq!(labels.int64_value(&[0]), 7);
    }
}
