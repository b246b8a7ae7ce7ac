//! Tensors of any element type and strides, with NaN wherever no element lies.

use std::ffi::c_void;

use half::{bf16, f16};
use naiad::problem::DType;
use proptest::prelude::*;
use proptest::test_runner::TestRng;

/// Elements on either side of a tensor. An odd count leaves it aligned to one element only.
const GUARD: usize = 33;
const POISON: u8 = 0xff;

/// How to lay out a tensor of `N` dimensions.
#[derive(Debug, Clone, Copy)]
pub struct Arrangement<const N: usize> {
    /// The dimensions, innermost first.
    order: [usize; N],
    /// The step between elements of each dimension. 0 repeats one element.
    steps: [usize; N],
}

impl<const N: usize> Arrangement<N> {
    pub fn contiguous() -> Self {
        Self { order: std::array::from_fn(|index| N - 1 - index), steps: [1; N] }
    }

    pub fn channels_last() -> Self {
        let mut arrangement = Self::contiguous();
        arrangement.order[..N - 1].rotate_right(1);
        arrangement
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let order = Just(Vec::from_iter(0..N)).prop_shuffle().prop_map(|v| v.try_into().unwrap());
        let steps = prop::array::uniform(prop::sample::select(&[1, 1, 1, 1, 1, 2, 3, 0][..]));
        prop_oneof![
            Just(Self::contiguous()),
            Just(Self::channels_last()),
            (order, steps).prop_map(|(order, steps)| Self { order, steps }),
        ]
    }

    pub fn dense(self) -> Self {
        Self { steps: [1; N], ..self }
    }

    pub fn strides(&self, shape: [usize; N]) -> [usize; N] {
        let (mut strides, mut pitch) = ([0; N], 1);
        for axis in self.order.into_iter().filter(|&axis| shape[axis] > 1) {
            strides[axis] = pitch * self.steps[axis];
            pitch = pitch.max(strides[axis] * shape[axis]);
        }
        strides
    }
}

/// The offset of each element, with the last dimension innermost.
pub fn offsets(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&len, &stride)| {
        outer.iter().flat_map(|first| (0..len).map(move |index| first + index * stride)).collect()
    })
}

pub struct Tensor {
    dtype: DType,
    offsets: Vec<usize>,
    /// Whether some elements share their memory.
    pub repeats: bool,
    /// In words, so that every type is aligned.
    memory: Vec<u64>,
}

impl Tensor {
    pub fn poisoned(dtype: DType, offsets: Vec<usize>) -> Self {
        let elements = offsets.iter().max().unwrap() + 1 + 2 * GUARD;
        let words = (elements * dtype.bytes()).div_ceil(8);
        let repeats = offsets[1..].contains(&0);
        Self { dtype, offsets, repeats, memory: vec![u64::from_ne_bytes([POISON; 8]); words] }
    }

    /// Uniform over `values`.
    pub fn random(dtype: DType, offsets: Vec<usize>, values: [f64; 2], rng: &mut TestRng) -> Self {
        let mut tensor = Self::poisoned(dtype, offsets);
        for index in 0..tensor.offsets.len() {
            tensor.set(index, rng.random_range(values[0]..values[1]));
        }
        tensor
    }

    pub fn address(&mut self) -> *mut c_void {
        self.memory.as_mut_ptr().wrapping_byte_add(GUARD * self.dtype.bytes()).cast()
    }

    pub fn set(&mut self, index: usize, value: f64) {
        let (first, offset) = (self.address(), self.offsets[index]);
        // SAFETY: the memory holds every offset, in this type.
        unsafe {
            match self.dtype {
                DType::Float16 => *first.cast::<f16>().add(offset) = f16::from_f64(value),
                DType::Bfloat16 => *first.cast::<bf16>().add(offset) = bf16::from_f64(value),
                DType::Float32 => *first.cast::<f32>().add(offset) = value as f32,
                DType::Float64 => *first.cast::<f64>().add(offset) = value,
            }
        }
    }

    pub fn values(&mut self) -> Vec<f64> {
        let first = self.address();
        // SAFETY: the memory holds every offset, in this type.
        let value = |&offset: &usize| unsafe {
            match self.dtype {
                DType::Float16 => (*first.cast::<f16>().add(offset)).into(),
                DType::Bfloat16 => (*first.cast::<bf16>().add(offset)).into(),
                DType::Float32 => (*first.cast::<f32>().add(offset)).into(),
                DType::Float64 => *first.cast::<f64>().add(offset),
            }
        };
        self.offsets.iter().map(value).collect()
    }

    /// Whether the memory before and after a dense tensor is as it was made.
    pub fn guards_are_intact(&self) -> bool {
        let bytes: Vec<_> = self.memory.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let [start, end] = [0, self.offsets.len()].map(|at| (GUARD + at) * self.dtype.bytes());
        bytes[..start].iter().chain(&bytes[end..]).all(|&byte| byte == POISON)
    }
}
