//! The inner loops. Each is written once over [`Simd`], and reached through a table, so that the
//! code which walks over a problem is compiled once and not for each instruction set and type.

mod copy;
mod derivative;
mod dot;
mod epilogue;
mod tile;

use half::{bf16, f16};

pub use copy::{Dim, Elements};
pub use derivative::Derivative;
pub use dot::{MAX_STREAMED_ROWS, MaskedDots, STREAMED_COLUMNS, StreamedDots};
pub use epilogue::{Bias, Epilogue, Float};
pub use tile::{Product, Step};

#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512};
use super::simd::{Element, InstructionSet, Portable, Simd};
use crate::problem::DType;

/// The kernels for one instruction set and element type, which sum in `R`.
pub struct Kernels<R: 'static> {
    /// The values in a vector.
    pub lanes: usize,
    element_bytes: usize,
    widen: copy::Kernel,
    narrow: copy::Kernel,
    tiles: tile::Table<R>,
    masked_dots: dot::MaskedTable<R>,
    streamed_dots: dot::StreamedTable<R>,
    epilogue: unsafe fn(&Epilogue<R>),
    derivative: unsafe fn(Derivative<R>),
}

impl<R: Float> Kernels<R> {
    const fn new<S: Simd<Real = R>, E: Element<Real = R>>() -> Self {
        Self {
            lanes: S::LANES,
            element_bytes: size_of::<E>(),
            widen: copy::kernel::<S, E, R>,
            narrow: copy::kernel::<S, R, E>,
            tiles: tile::table::<S>(),
            masked_dots: dot::masked_table::<S>(),
            streamed_dots: dot::streamed_table::<S, E>(),
            epilogue: epilogue::kernel::<S>,
            derivative: derivative::kernel::<S>,
        }
    }
}

impl Kernels<f32> {
    /// For any type but float64. They may be run only on a processor that has `instructions`.
    pub fn single(instructions: InstructionSet, dtype: DType) -> &'static Self {
        fn of<S: Simd<Real = f32>>(dtype: DType) -> &'static Kernels<f32> {
            match dtype {
                DType::Float16 => &const { Kernels::new::<S, f16>() },
                DType::Bfloat16 => &const { Kernels::new::<S, bf16>() },
                DType::Float32 => &const { Kernels::new::<S, f32>() },
                DType::Float64 => unreachable!("float64 is summed in float64"),
            }
        }
        match instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => of::<Avx512>(dtype),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => of::<Avx2>(dtype),
            InstructionSet::Portable => of::<Portable<f32, 4>>(dtype),
        }
    }
}

impl Kernels<f64> {
    /// For float64, which is always portable.
    pub fn double() -> &'static Self {
        &const { Self::new::<Portable<f64, 2>, f64>() }
    }
}
