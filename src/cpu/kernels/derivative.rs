//! The gradient through an activation and a gate, on a block that has been widened.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Float, Kernels};
use crate::cpu::simd::Simd;
use crate::problem::Activation;

/// Turns the gradient of `activation(value) * up` into those of `value` and `up`, in place.
pub struct Derivative<'a, R> {
    pub activation: Activation,
    /// Becomes the value's gradient.
    pub grads: &'a mut [R],
    /// Becomes the gradient of `up`.
    pub values: &'a mut [R],
    pub ups: &'a [R],
}

impl<R: Float> Kernels<R> {
    /// # Safety
    /// The processor must have the table's instructions.
    pub unsafe fn differentiate(&self, derivative: Derivative<R>) {
        // SAFETY: passed on to the caller.
        unsafe { (self.derivative)(derivative) }
    }
}

pub unsafe fn kernel<S: Simd<Real: Float>>(derivative: Derivative<S::Real>) {
    // SAFETY: a table is used only where its instructions exist.
    unsafe {
        S::enter(
            #[inline(always)]
            |_| differentiate(derivative),
        );
    }
}

#[inline(always)]
fn differentiate<R: Float>(Derivative { activation, grads, values, ups }: Derivative<R>) {
    // `$both` gives the activation at `$x`, and the gradient before it from `$grad` after it.
    macro_rules! each {
        (|$x:ident, $grad:ident| $both:expr) => {
            for ((grad, value), &up) in grads.iter_mut().zip(values).zip(ups) {
                let ($x, $grad) = (*value, *grad * up);
                let (activated, before) = $both;
                (*value, *grad) = (*grad * activated, before);
            }
        };
    }
    let linear = R::from_f64(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    let cubic = linear * R::from_f64(0.044715);
    match activation {
        Activation::Identity => each!(|x, grad| (x, grad)),
        Activation::Relu => {
            each!(|x, grad| if x <= R::ZERO { (R::ZERO, R::ZERO) } else { (x, grad) });
        }
        Activation::Silu => each!(|x, grad| times_sigmoid(x, x, R::from_f64(1.0), grad)),
        Activation::Gelu => each!(|x, grad| {
            let probability = x.normal_cdf();
            (x * probability, grad * (probability + x * x.normal_density()))
        }),
        Activation::GeluTanh => each!(|x, grad| {
            let slope = linear + R::from_f64(3.0) * cubic * x * x;
            times_sigmoid(x, x * (linear + cubic * x * x), slope, grad)
        }),
    }
}

/// `x * sigmoid(t)`, and `grad` times its derivative, where `t` has this slope in `x`.
#[inline(always)]
fn times_sigmoid<R: Float>(x: R, t: R, slope: R, grad: R) -> (R, R) {
    let sigmoid = t.sigmoid();
    let complement = R::from_f64(1.0) + R::from_f64(-1.0) * sigmoid;
    (x * sigmoid, grad * (sigmoid + sigmoid * complement * x * slope))
}
