//! Layers in the manner of [`tch::nn`].
//!
//! [`conv2d`] and [`linear`] take the arguments of their namesakes, and name and initialise their
//! variables alike, so saved weights load into either. As in `tch`, [`Module::forward`] panics on
//! bad input; each layer's `f_forward` returns the error.
//!
//! ```
//! use naiad::{Activation, nn};
//! use tch::nn::{Module, OptimizerConfig, Sgd, VarStore, seq};
//! use tch::{Device, Kind, Tensor};
//!
//! let device = Device::cuda_if_available();
//! let variables = VarStore::new(device);
//! let root = variables.root();
//! let model = seq()
//!     .add(nn::conv2d(&root / "conv", 1, 4, 3, Default::default()).with_activation(Activation::Relu))
//!     .add_fn(Tensor::flat_view)
//!     .add(nn::linear(&root / "head", 4 * 6 * 6, 10, Default::default()));
//!
//! let images = Tensor::rand([16, 1, 8, 8], (Kind::Float, device));
//! let labels = Tensor::randint(10, [16], (Kind::Int64, device));
//! let loss = model.forward(&images).cross_entropy_for_logits(&labels);
//! Sgd::default().build(&variables, 0.01)?.backward_step(&loss);
//! # Ok::<(), tch::TchError>(())
//! ```

use std::borrow::Borrow;

use tch::Tensor;
pub use tch::nn::{ConvConfig, LinearConfig};
use tch::nn::{Module, PaddingMode, Path};

use crate::{Activation, ConvOptions, Error, Result};

/// A 2-D convolution, made by [`conv2d`].
#[derive(Debug)]
pub struct Conv2D {
    /// The weight, `[out_dim, in_dim / groups, ksize, ksize]`.
    pub ws: Tensor,
    /// The bias, `[out_dim]`.
    pub bs: Option<Tensor>,
    config: ConvConfig,
    activation: Activation,
}

/// Creates a 2-D convolution with a square filter, whose variables are `weight` and `bias`.
///
/// ```
/// use naiad::nn::{ConvConfig, conv2d};
/// use tch::{Device, Tensor, kind::FLOAT_CPU, nn::VarStore};
///
/// let variables = VarStore::new(Device::Cpu);
/// let layer = conv2d(variables.root(), 3, 8, 3, ConvConfig { padding: 1, ..Default::default() });
/// assert_eq!(layer.f_forward(&Tensor::randn([2, 3, 9, 9], FLOAT_CPU))?.size(), [2, 8, 9, 9]);
/// # Ok::<(), naiad::Error>(())
/// ```
pub fn conv2d<'a>(
    path: impl Borrow<Path<'a>>,
    in_dim: i64,
    out_dim: i64,
    ksize: i64,
    config: ConvConfig,
) -> Conv2D {
    let tch::nn::Conv2D { ws, bs, .. } = tch::nn::conv2d(path, in_dim, out_dim, ksize, config);
    Conv2D { ws, bs, config, activation: Activation::Identity }
}

impl Conv2D {
    /// Applies `activation` to the result, inside the kernel.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Convolves a batch `[B, C, H, W]`, or one image `[C, H, W]`.
    pub fn f_forward(&self, input: &Tensor) -> Result<Tensor> {
        if input.defined() && input.dim() == 3 {
            return Ok(self.f_forward(&input.unsqueeze(0))?.squeeze_dim(0));
        }
        let ConvConfig { stride, padding, dilation, groups, padding_mode, .. } = self.config;
        let (input, padding) = match padding_mode {
            PaddingMode::Zeros => (input, padding),
            mode => (&pad(input, mode, padding)?, 0),
        };
        let [stride, padding, dilation] = [stride, padding, dilation].map(|size| [size; 2]);
        let options = ConvOptions { stride, padding, dilation, groups };
        crate::conv(input, &self.ws, self.bs.as_ref(), options, self.activation)
    }
}

fn pad(input: &Tensor, mode: PaddingMode, padding: i64) -> Result<Tensor> {
    mode.f_pad(input, &[padding; 4]).map_err(|error| {
        // Its further lines are a C++ backtrace.
        let error = error.to_string();
        let reason = error.lines().next().unwrap_or_default();
        Error::Torch(format!("conv2d: cannot pad the input by {padding}: {reason}"))
    })
}

/// A fully connected layer, made by [`linear`].
#[derive(Debug)]
pub struct Linear {
    /// The weight, `[out_dim, in_dim]`.
    pub ws: Tensor,
    /// The bias, `[out_dim]`.
    pub bs: Option<Tensor>,
    activation: Activation,
}

/// Creates a fully connected layer, whose variables are `weight` and `bias`.
///
/// ```
/// use naiad::{Activation, nn::linear};
/// use tch::{Device, Tensor, kind::FLOAT_CPU, nn::VarStore};
///
/// let variables = VarStore::new(Device::Cpu);
/// let layer = linear(variables.root(), 20, 30, Default::default()).with_activation(Activation::Gelu);
/// assert_eq!(layer.f_forward(&Tensor::randn([4, 20], FLOAT_CPU))?.size(), [4, 30]);
/// # Ok::<(), naiad::Error>(())
/// ```
pub fn linear<'a>(
    path: impl Borrow<Path<'a>>,
    in_dim: i64,
    out_dim: i64,
    config: LinearConfig,
) -> Linear {
    let tch::nn::Linear { ws, bs } = tch::nn::linear(path, in_dim, out_dim, config);
    Linear { ws, bs, activation: Activation::Identity }
}

impl Linear {
    /// Applies `activation` to the result, inside the kernel.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Maps `[..., in_dim]` to `[..., out_dim]`.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::linear(x, &self.ws, self.bs.as_ref(), self.activation)
    }
}

/// The options of [`gated_mlp`]. The default is Llama's: SiLU and no bias.
#[derive(Debug, Clone, Copy)]
pub struct GatedMlpConfig {
    /// Applied to the gate.
    pub activation: Activation,
    /// Whether each of the three projections has a bias.
    pub bias: bool,
}

impl Default for GatedMlpConfig {
    fn default() -> Self {
        Self { activation: Activation::Silu, bias: false }
    }
}

/// `down_proj(activation(gate_proj(x)) * up_proj(x))`, made by [`gated_mlp`].
#[derive(Debug)]
pub struct GatedMlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    activation: Activation,
}

/// Creates a gated MLP. Its variables lie under `gate_proj`, `up_proj` and `down_proj`, as in
/// Llama's checkpoints.
///
/// ```
/// use naiad::nn::gated_mlp;
/// use tch::{Device, Tensor, kind::FLOAT_CPU, nn::VarStore};
///
/// let variables = VarStore::new(Device::Cpu);
/// let mlp = gated_mlp(variables.root() / "mlp", 64, 176, Default::default());
/// assert_eq!(variables.variables()["mlp.gate_proj.weight"].size(), [176, 64]);
/// assert_eq!(mlp.f_forward(&Tensor::randn([2, 5, 64], FLOAT_CPU))?.size(), [2, 5, 64]);
/// # Ok::<(), naiad::Error>(())
/// ```
pub fn gated_mlp<'a>(
    path: impl Borrow<Path<'a>>,
    hidden_size: i64,
    intermediate_size: i64,
    config: GatedMlpConfig,
) -> GatedMlp {
    let projection = |name, in_dim, out_dim| {
        let config = LinearConfig { bias: config.bias, ..Default::default() };
        linear(path.borrow() / name, in_dim, out_dim, config)
    };
    GatedMlp {
        gate_proj: projection("gate_proj", hidden_size, intermediate_size),
        up_proj: projection("up_proj", hidden_size, intermediate_size),
        down_proj: projection("down_proj", intermediate_size, hidden_size),
        activation: config.activation,
    }
}

impl GatedMlp {
    /// Maps `[..., hidden_size]` to the same shape, with one fused call for the gate.
    pub fn f_forward(&self, x: &Tensor) -> Result<Tensor> {
        let (gate, up) = (&self.gate_proj, &self.up_proj);
        let (gate_bias, up_bias) = (gate.bs.as_ref(), up.bs.as_ref());
        let inner = crate::gated_proj(x, &gate.ws, &up.ws, self.activation, gate_bias, up_bias)?;
        self.down_proj.f_forward(&inner)
    }
}

macro_rules! impl_module {
    ($($layer:ty),*) => {$(
        impl Module for $layer {
            fn forward(&self, input: &Tensor) -> Tensor {
                self.f_forward(input).unwrap_or_else(|error| panic!("{error}"))
            }
        }
    )*};
}

impl_module!(Conv2D, Linear, GatedMlp);
