//! What a program is made for, and the sizes that follow from its type.

use crate::backend::Sizes;
use crate::cuda::costs::Costs;
use crate::cuda::program::{Gpu, LaunchBuilder};
use crate::problem::{DType, Numerics};

/// The bytes of the widest access, and of one row of a tensor core's matrices.
pub const UNIT_BYTES: usize = 16;
pub const WARPGROUP: usize = 128;

/// The GPU, and whether image sizes are constants of the kernel.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    pub gpu: &'a Gpu,
    pub sizes: Sizes,
    /// Only for ranking candidates.
    pub costs: &'a Costs,
}

impl Target<'_> {
    /// Starts a launch whose kernel knows its `Element` and `Factor` types.
    pub fn launch(
        self,
        name: &str,
        file: &'static str,
        numerics: Numerics,
        largest_index: usize,
    ) -> LaunchBuilder {
        let element = type_name(numerics.dtype);
        let mut launch = LaunchBuilder::new(name, file, self.sizes, largest_index);
        launch
            .alias("Element", element)
            .alias("Factor", if numerics.tf32 { "tf32" } else { element });
        launch
    }
}

/// What kernels call a type.
pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Float16 => "f16",
        DType::Bfloat16 => "bf16",
        DType::Float32 => "float",
        DType::Float64 => "double",
    }
}

pub fn unit_elements(numerics: Numerics) -> usize {
    UNIT_BYTES / numerics.dtype.bytes()
}

pub fn uses_tensor_cores(numerics: Numerics) -> bool {
    numerics.tf32 || numerics.dtype.bytes() == 2
}

/// The largest power of two, up to `limit`, that divides every one of `values`.
pub fn common_power_of_two(limit: usize, values: impl IntoIterator<Item = usize>) -> usize {
    1 << values.into_iter().fold(limit, |bits, value| bits | value).trailing_zeros()
}
