//! Tensors and arguments, as they cross in either direction.

use std::num::NonZeroUsize;

use tinyvec::TinyVec;

use super::ffi::{self, DeviceType, ElementType, Frame, RawValue, ValueKind};
use crate::ops::{Description, IValue, Location, Tensor, Tensors};
use crate::problem::DType;
use crate::registry::Device;
use crate::{Error, Result};

/// In the order of [`ElementType`].
const DTYPES: [DType; 4] = [DType::Float16, DType::Bfloat16, DType::Float32, DType::Float64];

pub fn element_type(dtype: DType) -> ElementType {
    ElementType { repr: DTYPES.iter().take_while(|&&other| other != dtype).count() as u8 }
}

pub fn torch_error(exception: cxx::Exception) -> Error {
    Error::Torch(exception.what().into())
}

/// A counted reference to a `c10::TensorImpl`.
pub struct Reference(NonZeroUsize);

impl Reference {
    /// # Safety
    /// `tensor` must be 0, or carry a reference that the caller gives up.
    pub unsafe fn take(tensor: usize) -> Option<Self> {
        NonZeroUsize::new(tensor).map(Self)
    }

    /// # Safety
    /// `tensor` must be 0 or live.
    pub unsafe fn share(tensor: usize) -> Option<Self> {
        // SAFETY: passed on to the caller. The reference that is taken has just been added.
        unsafe {
            ffi::retain(tensor);
            Self::take(tensor)
        }
    }

    #[inline]
    pub fn allocate(
        frame: &Frame,
        sizes: &[i64],
        dtype: DType,
        channels_last: bool,
    ) -> Result<Self> {
        let tensor = ffi::allocate(frame, sizes, element_type(dtype), channels_last);
        // SAFETY: a new tensor carries a reference.
        let reference = unsafe { Self::take(tensor.map_err(torch_error)?) };
        reference.ok_or_else(|| Error::Internal("no tensor was made".into()))
    }

    /// Of its first element.
    #[inline]
    pub fn address(&self) -> usize {
        // SAFETY: this holds one reference.
        unsafe { ffi::address(self.0.get()) }
    }

    /// The tensor's address, with this reference.
    pub fn give(self) -> usize {
        std::mem::ManuallyDrop::new(self).0.get()
    }

    pub fn describe(self, frame: &Frame) -> Result<Tensor> {
        // SAFETY: the tensor is live, and the view is copied before the frame is used again.
        let view = unsafe { ffi::describe(frame, self.0.get()) }.map_err(torch_error)?;
        let dtype = DTYPES.get(usize::from(view.element_type.repr)).copied();
        let description = Description {
            sizes: view.sizes.into(),
            strides: view.strides.into(),
            data: view.data,
            capacity: view.capacity,
            dtype: dtype.ok_or_else(|| view.element_name.into()),
            location: match view.device {
                DeviceType::Cpu => Location::Memory(Device::Cpu),
                DeviceType::Cuda => Location::Memory(Device::Cuda(view.device_index)),
                DeviceType::Meta => Location::Meta,
                _ => Location::Other,
            },
            is_for_gpu: view.is_for_gpu,
            channels_last: view.channels_last,
            wants_gradient: view.wants_gradient,
            has_tangent: view.has_tangent,
        };
        Ok(Tensor::new(description, self))
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: this holds one reference.
        unsafe { ffi::release(self.0.get()) }
    }
}

/// The address of a tensor, which is live as long as `tensor` is, or 0.
pub fn lend(tensor: Option<&Tensor>) -> usize {
    let reference =
        |tensor: &Tensor| tensor.owner().downcast_ref::<Reference>().map(|it| it.0.get());
    tensor.map_or(0, |tensor| reference(tensor).expect("a forecast's tensors never leave it"))
}

pub fn lend_all<'a>(tensors: impl Iterator<Item = Option<&'a Tensor>>) -> TinyVec<[usize; 8]> {
    tensors.map(lend).collect()
}

pub fn give(tensors: Tensors) -> Vec<usize> {
    let give = |tensor: Option<Tensor>| {
        let address = lend(tensor.as_ref());
        // SAFETY: `tensor` keeps it live.
        unsafe { ffi::retain(address) };
        address
    };
    tensors.into_iter().map(give).collect()
}

/// # Safety
/// As for [`Reference::take`].
pub unsafe fn take(frame: &Frame, tensors: Vec<usize>) -> Result<Tensors> {
    // SAFETY: passed on to the caller. All are taken first, so that a failure releases them all.
    let references: Vec<_> = tensors.into_iter().map(|it| unsafe { Reference::take(it) }).collect();
    references.into_iter().map(|it| it.map(|it| it.describe(frame)).transpose()).collect()
}

/// Leaves room for one more.
///
/// # Safety
/// The values' tensors must be live.
#[inline]
pub unsafe fn read_all<'a>(frame: &Frame, raw: &[RawValue<'a>]) -> Result<Vec<IValue<'a>>> {
    let mut values = Vec::with_capacity(raw.len() + 1);
    for value in raw {
        // SAFETY: passed on to the caller.
        values.push(unsafe { read(frame, value) }?);
    }
    Ok(values)
}

#[inline]
unsafe fn read<'a>(frame: &Frame, raw: &RawValue<'a>) -> Result<IValue<'a>> {
    // SAFETY: passed on to the caller.
    let tensor = |&address: &i64| unsafe { Reference::share(address as usize) };
    let described = |address| tensor(address).map(|reference| reference.describe(frame));
    Ok(match raw.kind {
        ValueKind::Tensor => {
            described(&raw.integer).transpose()?.map_or(IValue::None, IValue::Tensor)
        }
        ValueKind::Tensors => {
            IValue::Tensors(raw.integers.iter().filter_map(described).collect::<Result<_>>()?)
        }
        ValueKind::Int => IValue::Int(raw.integer),
        ValueKind::Ints => IValue::Ints(raw.integers.into()),
        ValueKind::Float => IValue::Float(raw.real),
        ValueKind::Text => IValue::Text(String::from_utf8_lossy(raw.text)),
        _ => IValue::None,
    })
}

/// Calls an operator, and gives results that each carry a reference.
pub fn dispatch(frame: &Frame, name: &'static str, arguments: &[IValue]) -> Result<Vec<usize>> {
    let address = |tensor| lend(Some(tensor)) as i64;
    let listed = arguments.iter().flat_map(|value| match value {
        IValue::Tensors(tensors) => &tensors[..],
        _ => &[],
    });
    let listed: Vec<_> = listed.map(address).collect();
    let mut listed = &listed[..];

    let none =
        || RawValue { kind: ValueKind::None, integer: 0, real: 0.0, integers: &[], text: &[] };
    let number = |kind, integer| RawValue { kind, integer, ..none() };
    let list = |kind, integers| RawValue { kind, integers, ..none() };
    let raw = arguments.iter().map(|value| match value {
        IValue::None => none(),
        IValue::Tensor(tensor) => number(ValueKind::Tensor, address(tensor)),
        IValue::Tensors(tensors) => {
            list(ValueKind::Tensors, listed.split_off(..tensors.len()).unwrap_or_default())
        }
        IValue::Int(integer) => number(ValueKind::Int, *integer),
        IValue::Ints(integers) => list(ValueKind::Ints, integers),
        IValue::Float(real) => RawValue { kind: ValueKind::Float, real: *real, ..none() },
        IValue::Bool(flag) => number(ValueKind::Bool, i64::from(*flag)),
        IValue::Bools(flags) => list(ValueKind::Bools, flags),
        IValue::Text(text) => RawValue { kind: ValueKind::Text, text: text.as_bytes(), ..none() },
        IValue::Type(dtype) => number(ValueKind::ElementType, element_type(*dtype).repr.into()),
        IValue::Format { rank, channels_last } => {
            number(ValueKind::MemoryFormat, if *channels_last { *rank as i64 } else { 0 })
        }
    });
    let raw: Vec<_> = raw.collect();
    // SAFETY: `arguments` keeps its tensors live, and the dispatcher checks the values' types.
    unsafe { ffi::dispatch(frame, name, &raw) }.map_err(torch_error)
}
