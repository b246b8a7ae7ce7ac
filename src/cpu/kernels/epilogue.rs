//! Bias, activation and gate, applied to a block of sums while it is still in the cache.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::slice;

use super::Kernels;
use crate::cpu::simd::{Real, Simd};
use crate::problem::Activation;

/// The values that are added to a block of sums.
#[derive(Clone, Copy)]
pub enum Bias<R> {
    None,
    EachRow(*const R),
    EachColumn(*const R),
}

/// `sums = activation(sums + bias) * gate`, on a dense block whose rows are whole vectors.
#[derive(Clone, Copy)]
pub struct Epilogue<R> {
    pub sums: *mut R,
    pub rows: usize,
    pub pitch: usize,
    pub bias: Bias<R>,
    pub activation: Activation,
    /// A second block of the same shape.
    pub gate: Option<*const R>,
}

impl<R: Float> Kernels<R> {
    /// # Safety
    /// The blocks must be initialised and disjoint, and a bias must have `rows` or `pitch` values.
    pub unsafe fn finish(&self, epilogue: &Epilogue<R>) {
        // SAFETY: the caller vouches for the blocks.
        unsafe { (self.epilogue)(epilogue) }
    }
}

pub unsafe fn kernel<S: Simd<Real: Float>>(epilogue: &Epilogue<S::Real>) {
    let &Epilogue { sums, rows, pitch, bias, activation, gate } = epilogue;
    // SAFETY: a table is used only where its instructions exist; `finish` vouches for the rest.
    unsafe {
        S::enter(
            #[inline(always)]
            |simd| {
                for row in 0..rows {
                    for column in (0..pitch).step_by(S::LANES) {
                        let bias = match bias {
                            Bias::None => break,
                            Bias::EachRow(values) => simd.splat(*values.add(row)),
                            Bias::EachColumn(values) => simd.load(values.add(column)),
                        };
                        let sum = sums.add(row * pitch + column);
                        simd.store(sum, simd.add(simd.load(sum), bias));
                    }
                }
                let sums = slice::from_raw_parts_mut(sums, rows * pitch);
                activate(sums, activation);
                if let Some(gate) = gate {
                    for (sum, &gate) in
                        sums.iter_mut().zip(slice::from_raw_parts(gate, rows * pitch))
                    {
                        *sum = *sum * gate;
                    }
                }
            },
        );
    }
}

/// The loops have no branches, so that the compiler vectorises them for the caller's instructions.
#[inline(always)]
fn activate<R: Float>(values: &mut [R], activation: Activation) {
    macro_rules! each {
        (|$x:ident| $result:expr) => {
            for value in values {
                let $x = *value;
                *value = $result;
            }
        };
    }
    // 1 + tanh(u) is 2 sigmoid(2u), which does not cancel for negative u.
    let linear = R::from_f64(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    let cubic = linear * R::from_f64(0.044715);
    match activation {
        Activation::Identity => {}
        Activation::Relu => each!(|x| if x < R::ZERO { R::ZERO } else { x }),
        Activation::Silu => each!(|x| x * x.sigmoid()),
        Activation::Gelu => each!(|x| x * x.normal_cdf()),
        Activation::GeluTanh => each!(|x| x * (x * (linear + cubic * x * x)).sigmoid()),
    }
}

/// A [`Real`] with the functions that activations need, each with a small relative error.
pub trait Float: Real {
    fn sigmoid(self) -> Self;
    fn normal_cdf(self) -> Self;
    fn normal_density(self) -> Self;
}

const PEAK_DENSITY: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

impl Float for f64 {
    fn sigmoid(self) -> Self {
        1.0 / (1.0 + (-self).exp())
    }

    fn normal_cdf(self) -> Self {
        0.5 * libm::erfc(-self * FRAC_1_SQRT_2)
    }

    fn normal_density(self) -> Self {
        PEAK_DENSITY * (-0.5 * self * self).exp()
    }
}

impl Float for f32 {
    #[inline(always)]
    fn sigmoid(self) -> Self {
        let small = exp_of_negative(-self.abs());
        (if self < 0.0 { small } else { 1.0 }) / (1.0 + small)
    }

    #[inline(always)]
    fn normal_cdf(self) -> Self {
        // The tail is `t * FIT(t) * exp(-x² / 2)`. `FIT` interpolates at the Chebyshev nodes of the
        // `t` for which |x| < 13.5, with a relative error of 2e-8.
        const FIT: [f64; 10] = [
            0.014993633,
            -0.054129515,
            0.03114305,
            0.056012686,
            -0.01045506,
            0.09924572,
            0.067581266,
            0.09648022,
            0.09937381,
            0.099754184,
        ];
        let t = 1.0 / (1.0 + 0.25 * self.abs());
        let tail = t * polynomial(FIT, t) * exp_of_negative(-0.5 * self * self);
        if self < 0.0 { tail } else { 1.0 - tail }
    }

    #[inline(always)]
    fn normal_density(self) -> Self {
        PEAK_DENSITY as f32 * exp_of_negative(-0.5 * self * self)
    }
}

/// `exp(x)` for `x` up to about 0. Results below the normal range become 0.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    const TAYLOR: [f64; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = x - power * LN_2_HIGH - power * LN_2_LOW;
    let result = polynomial(TAYLOR, rest) * f32::from_bits(shifted.to_bits() << 23);
    if x < -87.0 { 0.0 } else { result }
}

/// The highest power's coefficient comes first.
#[inline(always)]
fn polynomial<const N: usize>(coefficients: [f64; N], x: f32) -> f32 {
    let mut value = coefficients[0] as f32;
    for &coefficient in &coefficients[1..] {
        value = value * x + coefficient as f32;
    }
    value
}
