//! The checks that every tensor argument goes through, and what is read from its strides.

use std::ops::RangeInclusive;

use super::{check_limits, refusal};
use crate::Result;
use crate::bridge::ffi::{DeviceKind, ElementType, TensorView};
use crate::problem::{DType, MAX_ALIGNMENT};

/// A tensor with its name in the operator's schema.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub name: &'static str,
    pub view: &'a TensorView<'a>,
}

impl Named<'_> {
    /// The element type, if Naiad has kernels for it on this tensor's device.
    pub fn dtype(self) -> Result<DType> {
        if !self.view.present {
            return Err(refusal(self.name, "a tensor", "an undefined one"));
        }
        if self.view.device == DeviceKind::Other {
            return Err(refusal(self.name, "a CPU or CUDA tensor", self.view.device_name()));
        }
        self.view.dtype().ok_or_else(|| {
            refusal(self.name, "float16, bfloat16, float32 or float64", self.view.type_name())
        })
    }

    /// Requires the device and the element type of `first`.
    pub fn check_like(self, first: Named) -> Result<()> {
        let (this, that) = (self.view, first.view);
        if !this.present {
            return Err(refusal(self.name, "a tensor", "an undefined one"));
        }
        if (this.device, this.device_index) != (that.device, that.device_index) {
            let expected = format!("the device of {}, {}", first.name, that.device_name());
            return Err(refusal(self.name, expected, this.device_name()));
        }
        if this.element_type != that.element_type {
            let expected = format!("the dtype of {}, {}", first.name, that.type_name());
            return Err(refusal(self.name, expected, this.type_name()));
        }
        Ok(())
    }

    /// Requires a number of dimensions, which `form` describes. Gives the number.
    pub fn check_rank(self, ranks: RangeInclusive<usize>, form: &str) -> Result<usize> {
        let rank = self.view.sizes.len();
        if ranks.contains(&rank) {
            return Ok(rank);
        }
        let count = match (*ranks.start(), *ranks.end()) {
            (least, usize::MAX) => format!("at least {}", dimensions(least)),
            (least, most) if least == most => dimensions(most),
            (least, most) => format!("{least} to {}", dimensions(most)),
        };
        Err(refusal(self.name, format_args!("{count}, {form}"), dimensions(rank)))
    }

    /// Requires the shape of `first`.
    pub fn check_shape_like(self, first: Named) -> Result<()> {
        if self.view.sizes == first.view.sizes {
            return Ok(());
        }
        let expected = format!("the shape of {}, {:?}", first.name, first.view.sizes);
        Err(refusal(self.name, expected, format_args!("{:?}", self.view.sizes)))
    }

    /// Requires a shape within the limits, and storage that holds all of it.
    pub fn check_extent(self) -> Result<()> {
        let view = self.view;
        check_limits(self.name, "a shape", view.sizes)?;
        if view.device == DeviceKind::Meta || view.sizes.contains(&0) {
            return Ok(());
        }
        // A storage can be shrunk under its tensors, as sharded training does to parameters.
        let last = view.sizes.iter().zip(view.strides).fold(0usize, |last, (&size, &stride)| {
            last.saturating_add((size as usize - 1).saturating_mul(stride as usize))
        });
        let bytes = last.saturating_add(1).saturating_mul(view.dtype().map_or(0, DType::bytes));
        if bytes > view.capacity {
            let expected = format!("{bytes} bytes of storage");
            return Err(refusal(self.name, expected, view.capacity));
        }
        Ok(())
    }

    /// For a bias: requires that it is absent, or a vector of the same kind as `first`.
    pub fn check_bias_form(self, first: Named) -> Result<()> {
        if self.view.present {
            self.check_like(first)?;
            self.check_rank(1..=1, "one value for each output")?;
        }
        Ok(())
    }

    /// For a bias of the right form: requires one value for each of the `outputs`.
    pub fn check_bias_length(self, outputs: i64) -> Result<()> {
        match *self.view.sizes {
            [] => Ok(()),
            [length] if length == outputs => self.check_extent(),
            ref sizes => {
                let expected = format!("one value for each output, [{outputs}]");
                Err(refusal(self.name, expected, format_args!("{sizes:?}")))
            }
        }
    }
}

fn dimensions(count: usize) -> String {
    format!("{count} dimension{}", if count == 1 { "" } else { "s" })
}

impl TensorView<'_> {
    /// The stride of a dimension, or 0 if its size is 1.
    pub(super) fn stride(&self, dimension: usize) -> usize {
        if self.sizes[dimension] == 1 { 0 } else { self.strides[dimension] as usize }
    }

    pub(super) fn alignment(&self) -> usize {
        1 << (self.data | MAX_ALIGNMENT).trailing_zeros()
    }

    /// The step between rows, if all dimensions but the last can be taken as one.
    pub(crate) fn row_stride(&self) -> Option<usize> {
        let leading = self.sizes.iter().zip(self.strides).rev().skip(1);
        let mut steps = leading.filter(|&(&size, _)| size != 1);
        let Some((&size, &stride)) = steps.next() else { return Some(0) };
        steps.try_fold(size.checked_mul(stride)?, |expected, (&size, &stride)| {
            size.checked_mul(stride).filter(|_| stride == expected)
        })?;
        Some(stride as usize)
    }

    fn dtype(&self) -> Option<DType> {
        match self.element_type {
            ElementType::Float16 => Some(DType::Float16),
            ElementType::Bfloat16 => Some(DType::Bfloat16),
            ElementType::Float32 => Some(DType::Float32),
            ElementType::Float64 => Some(DType::Float64),
            _ => None,
        }
    }

    fn type_name(&self) -> String {
        self.dtype().map_or(self.element_name.into(), |dtype| format!("{dtype:?}").to_lowercase())
    }

    fn device_name(&self) -> String {
        match self.device {
            DeviceKind::Cpu => "cpu".into(),
            DeviceKind::Cuda => format!("cuda:{}", self.device_index),
            DeviceKind::Meta => "meta".into(),
            _ => "another kind of device".into(),
        }
    }
}
