//! The ways in which the register tile can form the terms of its sums.

use std::marker::PhantomData;

#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::Avx512;
use crate::cpu::simd::Simd;

pub type RealOf<T> = <<T as Terms>::Simd as Simd>::Real;
pub type VectorOf<T> = <<T as Terms>::Simd as Simd>::Vector;

/// By default, one value of the left factor multiplies every lane of the right.
pub trait Terms {
    type Simd: Simd;

    /// # Safety
    /// As for [`Simd::enter`].
    #[inline(always)]
    unsafe fn enter(body: impl FnOnce(Self::Simd)) {
        // SAFETY: the caller vouches for the processor.
        unsafe { Self::Simd::enter(body) }
    }

    /// # Safety
    /// `from` must hold what this kind of term reads. It need not be aligned.
    #[inline(always)]
    unsafe fn left(simd: Self::Simd, from: *const RealOf<Self>) -> VectorOf<Self> {
        // SAFETY: the caller vouches for one value.
        simd.splat(unsafe { from.read_unaligned() })
    }

    /// # Safety
    /// Only within [`Terms::enter`].
    #[inline(always)]
    unsafe fn mul_add(
        simd: Self::Simd,
        left: VectorOf<Self>,
        right: VectorOf<Self>,
        sum: VectorOf<Self>,
    ) -> VectorOf<Self> {
        simd.mul_add(left, right, sum)
    }
}

/// A plain product.
pub struct Broadcast<S>(PhantomData<S>);

impl<S: Simd> Terms for Broadcast<S> {
    type Simd = S;
}

/// An independent product in each lane: an element of the left factor is a whole vector.
pub struct Lanewise<S>(PhantomData<S>);

impl<S: Simd> Terms for Lanewise<S> {
    type Simd = S;

    #[inline(always)]
    unsafe fn left(simd: S, from: *const S::Real) -> S::Vector {
        // SAFETY: the caller vouches for a vector.
        unsafe { simd.load(from) }
    }
}

/// Each 32-bit element of the factors holds two bfloat16 terms.
#[cfg(target_arch = "x86_64")]
pub struct Bfloat16Pairs;

#[cfg(target_arch = "x86_64")]
impl Terms for Bfloat16Pairs {
    type Simd = Avx512;

    #[inline(always)]
    unsafe fn enter(body: impl FnOnce(Avx512)) {
        // SAFETY: the caller vouches for the processor.
        unsafe { Avx512::enter_with_bf16(body) }
    }

    #[inline(always)]
    unsafe fn mul_add(
        simd: Avx512,
        left: VectorOf<Self>,
        right: VectorOf<Self>,
        sum: VectorOf<Self>,
    ) -> VectorOf<Self> {
        // SAFETY: `enter` was called, so the processor has the instruction.
        unsafe { simd.mul_add_pairs(left, right, sum) }
    }
}
