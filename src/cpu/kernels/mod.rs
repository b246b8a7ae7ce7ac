//! The inner loops. Each is written once over [`Simd`], and reached through a table, so that the
//! code which walks over a problem is compiled once and not for each instruction set and type.

mod copy;
mod derivative;
mod dot;
mod epilogue;
mod terms;
mod tile;

use half::{bf16, f16};

pub use copy::{Dim, Elements};
pub use derivative::{Aligned, Derivative, MAX_WIDTH};
pub use dot::{MAX_STREAMED_ROWS, MaskedDots, STREAMED_COLUMNS, StreamedDots};
pub use epilogue::{Bias, Epilogue, Float};
pub use tile::{Product, Row, Step, Tiles};

use self::terms::{Broadcast, Lanewise};
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512};
use super::simd::{Element, InstructionSet, Portable, Simd};
use crate::problem::DType;

/// The kernels for one instruction set and element type, which sum in `R`.
pub struct Kernels<R: 'static> {
    /// The values in a vector.
    pub lanes: usize,
    /// Tiles that broadcast the left factor's values.
    pub tiles: Tiles<R>,
    /// Tiles that compute an independent product in each lane.
    pub lanewise_tiles: Tiles<R>,
    /// Kernels whose element is two neighbouring terms, where the processor can multiply those.
    pub pairs: Option<&'static Self>,
    element_bytes: usize,
    widen: copy::Kernel,
    narrow: copy::Kernel,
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
            tiles: Tiles::full::<Broadcast<S>>(),
            lanewise_tiles: Tiles::tall::<Lanewise<S>>(),
            pairs: None,
            masked_dots: dot::masked_table::<S>(),
            streamed_dots: dot::streamed_table::<S, E>(),
            epilogue: epilogue::kernel::<S>,
            derivative: derivative::kernel::<S, E>,
        }
    }
}

impl<R> Kernels<R> {
    /// Whether the tensors' elements are of the type that tiles read.
    pub fn need_no_widening(&self) -> bool {
        self.element_bytes == size_of::<R>()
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
            InstructionSet::Avx512Bf16 if dtype == DType::Bfloat16 => {
                // Copies of float32 move any 32 bits unchanged.
                static PAIRS: Kernels<f32> = Kernels {
                    tiles: Tiles::tall::<terms::Bfloat16Pairs>(),
                    ..Kernels::new::<Avx512, f32>()
                };
                &const { Self { pairs: Some(&PAIRS), ..Self::new::<Avx512, bf16>() } }
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 | InstructionSet::Avx512 => of::<Avx512>(dtype),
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
