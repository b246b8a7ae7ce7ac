//! Element types, and what is done to single values.

use serde::{Deserialize, Serialize};

/// The element type that all tensors of a call share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    /// IEEE half precision, summed in float32.
    Float16,
    /// Brain floating point, summed in float32.
    Bfloat16,
    /// IEEE single precision.
    Float32,
    /// IEEE double precision.
    Float64,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Float32 => 4,
            Self::Float64 => 8,
        }
    }
}

/// The rules of a problem's arithmetic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Numerics {
    /// The element type.
    pub dtype: DType,
    /// Factors may be rounded to TF32. Set only for float32 on a GPU.
    pub tf32: bool,
    /// Every process must give the same bits, whatever it has tuned or seen.
    pub deterministic: bool,
}

/// The function applied to a sum and its bias.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`, which keeps NaN.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its `tanh` approximation.
    GeluTanh,
}

impl Activation {
    /// Every activation.
    pub const ALL: [Self; 5] = [Self::Identity, Self::Relu, Self::Silu, Self::Gelu, Self::GeluTanh];

    /// The name that the operators take.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Relu => "relu",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
        }
    }
}
