//! LeNet-5, for 32x32 images. Both versions name and initialise their variables alike.

use naiad::Activation::Relu;
use tch::Tensor;
use tch::nn::{Path, Sequential, seq};

/// On Naiad's layers, which add the bias and apply the ReLU inside their kernels.
pub fn on_naiad(root: &Path) -> Sequential {
    use naiad::nn::{conv2d, linear};
    seq()
        .add(conv2d(root / "conv1", 1, 6, 5, Default::default()).with_activation(Relu))
        .add_fn(pool)
        .add(conv2d(root / "conv2", 6, 16, 5, Default::default()).with_activation(Relu))
        .add_fn(|x| pool(x).flat_view())
        .add(linear(root / "fc1", 400, 120, Default::default()).with_activation(Relu))
        .add(linear(root / "fc2", 120, 84, Default::default()).with_activation(Relu))
        .add(linear(root / "fc3", 84, 10, Default::default()))
}

/// On `tch`'s own layers, for comparison.
pub fn on_tch(root: &Path) -> Sequential {
    use tch::nn::{conv2d, linear};
    seq()
        .add(conv2d(root / "conv1", 1, 6, 5, Default::default()))
        .add_fn(|x| pool(&x.relu()))
        .add(conv2d(root / "conv2", 6, 16, 5, Default::default()))
        .add_fn(|x| pool(&x.relu()).flat_view())
        .add(linear(root / "fc1", 400, 120, Default::default()))
        .add_fn(Tensor::relu)
        .add(linear(root / "fc2", 120, 84, Default::default()))
        .add_fn(Tensor::relu)
        .add(linear(root / "fc3", 84, 10, Default::default()))
}

fn pool(x: &Tensor) -> Tensor {
    x.avg_pool2d([2, 2], [2, 2], [0, 0], false, true, None)
}
