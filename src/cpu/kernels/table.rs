//! The kernels of one instruction set and type. They are reached through this table, so that the
//! code which walks over a problem is compiled once and not for each of those.

use half::{bf16, f16};

use super::copy::{self, CopyKernel, Dim, Elements, StridedCopy};
use super::depthwise::{self, DepthwiseSums};
use super::dot::{self, MaskedDots, StreamedDots};
use super::functions::{self, ChannelTotals};
use super::lanewise::LanewiseMap;
use super::math::Float;
use super::reduce::{self, StridedDot};
use super::sliding::{self, SlidingSums};
use super::terms::{self, Broadcast, Lanewise};
use super::tile::RegisterTiles;
use crate::cpu::blocks::{blocks, even_block};
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::{Avx2, Avx512};
use crate::cpu::simd::{Element, InstructionSet, Portable, Simd};
use crate::problem::{DType, Function};

/// The copies from a tensor and to it, for each [`DType`] in order.
type Conversions = [[CopyKernel; 2]; 4];

const fn in_vectors<S: Simd, E: Element<Real = S::Real>>() -> [CopyKernel; 2] {
    [copy::kernel::<S, E, S::Real>, copy::kernel::<S, S::Real, E>]
}

const fn in_scalars<R: Element, E: Element>() -> [CopyKernel; 2] {
    [copy::scalar_kernel::<E, R>, copy::scalar_kernel::<R, E>]
}

/// The kernels for one instruction set and element type, which sum in `R`.
pub struct Kernels<R: 'static> {
    /// The values in a vector.
    pub lanes: usize,
    /// Tiles that broadcast the left factor's values.
    pub tiles: RegisterTiles<R>,
    /// Tiles that compute an independent product in each lane.
    pub lanewise_tiles: RegisterTiles<R>,
    /// Kernels whose element is two neighbouring terms, where the processor can multiply those.
    pub pairs: Option<&'static Self>,
    /// The type of the problem's own tensors.
    pub dtype: DType,
    conversions: Conversions,
    masked_dots: dot::MaskedTable<R>,
    streamed_dots: dot::StreamedTable<R>,
    depthwise: unsafe fn(&DepthwiseSums<R>),
    sliding: unsafe fn(&SlidingSums<R>),
    strided_dot: unsafe fn(&StridedDot) -> f64,
    are_finite: unsafe fn(&[R]) -> bool,
    apply: unsafe fn(Function, &LanewiseMap<R>),
    round: unsafe fn(&LanewiseMap<R>),
    add_to_totals: unsafe fn(&ChannelTotals<R>),
}

impl<R: Float> Kernels<R> {
    const fn new<S: Simd<Real = R>, E: Element<Real = R>>(conversions: Conversions) -> Self {
        Self {
            lanes: S::LANES,
            dtype: E::DTYPE,
            conversions,
            tiles: RegisterTiles::full::<Broadcast<S>>(),
            lanewise_tiles: RegisterTiles::tall::<Lanewise<S>>(),
            pairs: None,
            masked_dots: dot::masked_table::<S>(),
            streamed_dots: dot::streamed_table::<S, E>(),
            depthwise: depthwise::kernel::<S, E>,
            sliding: sliding::kernel::<S, E>,
            strided_dot: reduce::strided_dot::<S, E>,
            are_finite: reduce::are_finite::<S>,
            apply: functions::apply::<R, S>,
            round: functions::round::<S, E>,
            add_to_totals: functions::add_to_totals::<S>,
        }
    }

    /// Whether the tensors' elements are of the type that tiles read.
    pub fn need_no_widening(&self) -> bool {
        self.dtype == R::DTYPE
    }

    /// Copies from a tensor. `dims` may come in any order.
    ///
    /// # Safety
    /// Both sides must be valid from their first element to their last, and must not overlap.
    pub unsafe fn load(&self, from: Elements, to: *mut R, dims: &[Dim]) {
        let [widen, _] = self.conversions[from.dtype as usize];
        let copy = StridedCopy::new(widen, [from.dtype.bytes(), size_of::<R>()], dims);
        // SAFETY: the caller vouches for both sides.
        unsafe { copy.run(from.address.cast(), to.cast()) }
    }

    /// Copies to a tensor, and rounds. `dims` may come in any order.
    ///
    /// # Safety
    /// As for [`Kernels::load`].
    pub unsafe fn store(&self, from: *const R, to: Elements, dims: &[Dim]) {
        let [_, narrow] = self.conversions[to.dtype as usize];
        let copy = StridedCopy::new(narrow, [size_of::<R>(), to.dtype.bytes()], dims);
        // SAFETY: the caller vouches for both sides.
        unsafe { copy.run(from.cast(), to.address.cast()) }
    }

    /// # Safety
    /// Every element that `dot` names must be valid, and of the problem's type.
    pub unsafe fn strided_dot(&self, dot: &StridedDot) -> f64 {
        // SAFETY: passed on to the caller.
        unsafe { (self.strided_dot)(dot) }
    }

    /// # Safety
    /// Every element that `sums` names must be valid, and of the type that it says.
    pub unsafe fn depthwise(&self, sums: &DepthwiseSums<R>) {
        // SAFETY: passed on to the caller.
        unsafe { (self.depthwise)(sums) }
    }

    /// # Safety
    /// As for [`Kernels::depthwise`].
    pub unsafe fn sliding(&self, sums: &SlidingSums<R>) {
        // SAFETY: passed on to the caller.
        unsafe { (self.sliding)(sums) }
    }

    /// Whether no value is NaN or infinite.
    ///
    /// # Safety
    /// The processor must have the table's instructions.
    pub unsafe fn are_finite(&self, values: &[R]) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { (self.are_finite)(values) }
    }

    /// # Safety
    /// As for [`LanewiseMap::run`].
    pub unsafe fn apply(&self, function: Function, map: &LanewiseMap<R>) {
        // SAFETY: passed on to the caller.
        unsafe {
            match function {
                Function::Round => (self.round)(map),
                _ => (self.apply)(function, map),
            }
        }
    }

    /// # Safety
    /// The factors must be valid to read, and each channel's total to read and write.
    pub unsafe fn add_to_totals(&self, sums: &ChannelTotals<R>) {
        // SAFETY: passed on to the caller.
        unsafe { (self.add_to_totals)(sums) }
    }

    /// # Safety
    /// Every element that `dots` names must be valid, whether the mask keeps it or not.
    pub unsafe fn masked_dots(&self, dots: &MaskedDots<R>) {
        for rows in blocks(dots.left_rows, even_block(dots.left_rows, self.masked_dots.len())) {
            // SAFETY: these are some of the caller's rows.
            unsafe {
                let left = dots.left.add(rows.start * dots.left_pitch);
                let sums = dots.sums.add(rows.start * dots.right_rows.len());
                self.masked_dots[rows.len() - 1](&MaskedDots { left, sums, ..*dots });
            }
        }
    }

    /// # Safety
    /// Every element that `dots` names must be valid.
    pub unsafe fn streamed_dots(&self, dots: &StreamedDots<R>) {
        // SAFETY: the caller vouches for the elements.
        unsafe { self.streamed_dots[dots.rows - 1](dots) }
    }
}

impl Kernels<f32> {
    const fn on<S: Simd<Real = f32>, E: Element<Real = f32>>() -> Self {
        Self::new::<S, E>([
            in_vectors::<S, f16>(),
            in_vectors::<S, bf16>(),
            in_vectors::<S, f32>(),
            in_scalars::<f32, f64>(),
        ])
    }

    /// For any type but float64. They may be run only on a processor that has `instructions`.
    pub fn single(instructions: InstructionSet, dtype: DType) -> &'static Self {
        fn of<S: Simd<Real = f32>>(dtype: DType) -> &'static Kernels<f32> {
            match dtype {
                DType::Float16 => &const { Kernels::on::<S, f16>() },
                DType::Bfloat16 => &const { Kernels::on::<S, bf16>() },
                DType::Float32 => &const { Kernels::on::<S, f32>() },
                DType::Float64 => unreachable!("float64 is summed in float64"),
            }
        }
        match instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 if dtype == DType::Bfloat16 => {
                // Copies of float32 move any 32 bits unchanged.
                static PAIRS: Kernels<f32> = Kernels {
                    tiles: RegisterTiles::tall::<terms::Bfloat16Pairs>(),
                    ..Kernels::on::<Avx512, f32>()
                };
                &const { Self { pairs: Some(&PAIRS), ..Self::on::<Avx512, bf16>() } }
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
        &const {
            Self::new::<Portable<f64, 2>, f64>([
                in_scalars::<f64, f16>(),
                in_scalars::<f64, bf16>(),
                in_scalars::<f64, f32>(),
                in_vectors::<Portable<f64, 2>, f64>(),
            ])
        }
    }
}
