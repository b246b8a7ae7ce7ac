//! All that decides what a call does, as words: its arguments, less their tensors' values and places.

use tinyvec::TinyVec;

use super::ffi::{self, Frame, RawValue, TensorView, ValueKind};
use super::values::torch_error;
use crate::Result;
use crate::ops::{IValue, Location, Tensor};
use crate::problem::MAX_ALIGNMENT;
use crate::registry::Device;

pub type Signature = TinyVec<[i64; 80]>;

/// Appends the arguments to `words`, and shows `visit` each tensor. A length precedes each list.
///
/// # Safety
/// The arguments' tensors must be live.
#[inline]
pub unsafe fn sign(
    frame: &Frame,
    arguments: &[RawValue],
    words: &mut Signature,
    mut visit: impl FnMut(&TensorView),
) -> Result<()> {
    for value in arguments {
        let head = |length: usize| (length as i64) << 8 | i64::from(value.kind.repr);
        match value.kind {
            ValueKind::Tensor | ValueKind::Tensors => {
                let is_list = value.kind == ValueKind::Tensors;
                let tensors = if is_list { value.integers } else { &[value.integer] };
                words.push(head(tensors.len()));
                for &tensor in tensors {
                    if tensor == 0 {
                        words.push(-1);
                        continue;
                    }
                    // SAFETY: passed on to the caller.
                    let view =
                        unsafe { ffi::describe(frame, tensor as usize) }.map_err(torch_error)?;
                    sign_tensor(&view, words);
                    visit(&view);
                }
            }
            ValueKind::Ints => {
                words.push(head(value.integers.len()));
                words.extend_from_slice(value.integers);
            }
            ValueKind::Text => {
                words.push(head(value.text.len()));
                sign_text(value.text, words);
            }
            _ => words.extend_from_slice(&[head(0), value.integer ^ value.real.to_bits() as i64]),
        }
    }
    Ok(())
}

/// The same for arguments that have been read. Its words differ, so the two must be kept apart.
#[inline]
pub fn sign_read(arguments: &[IValue], words: &mut Signature, mut visit: impl FnMut(&Tensor)) {
    let head = |kind: ValueKind, length: usize| (length as i64) << 8 | i64::from(kind.repr);
    let mut sign_tensor = |tensor: &Tensor, words: &mut Signature| {
        let dtype = tensor.dtype.as_ref().map_or(u8::MAX, |&dtype| dtype as u8);
        let [device, index] = match tensor.location {
            Location::Memory(Device::Cpu) => [0, 0],
            Location::Memory(Device::Cuda(index)) => [1, index],
            Location::Meta | Location::Other => [2, 0],
        };
        let facts = u32::from_le_bytes([dtype, device, index, tensor.alignment() as u8]);
        words.push(i64::from(facts) << 32 | head(ValueKind::Tensor, tensor.rank()));
        words.extend_from_slice(&tensor.sizes);
        words.extend_from_slice(&tensor.strides);
        visit(tensor);
    };
    for value in arguments {
        match value {
            IValue::Tensor(tensor) => sign_tensor(tensor, words),
            IValue::Tensors(tensors) => {
                words.push(head(ValueKind::Tensors, tensors.len()));
                tensors.iter().for_each(|tensor| sign_tensor(tensor, words));
            }
            IValue::Ints(integers) => {
                words.push(head(ValueKind::Ints, integers.len()));
                words.extend_from_slice(integers);
            }
            IValue::Text(text) => {
                words.push(head(ValueKind::Text, text.len()));
                sign_text(text.as_bytes(), words);
            }
            IValue::Int(integer) => words.extend([head(ValueKind::Int, 0), *integer]),
            IValue::Float(real) => words.extend([head(ValueKind::Float, 0), real.to_bits() as i64]),
            IValue::None => words.push(head(ValueKind::None, 0)),
            _ => unreachable!("no argument is read as any other kind"),
        }
    }
}

#[inline]
fn sign_text(text: &[u8], words: &mut Signature) {
    let (whole, rest) = text.as_chunks();
    words.extend(whole.iter().map(|&word| i64::from_le_bytes(word)));
    words.push(rest.iter().fold(0, |word, &byte| word << 8 | i64::from(byte)));
}

#[inline]
fn sign_tensor(view: &TensorView, words: &mut Signature) {
    let alignment = (view.data | MAX_ALIGNMENT).trailing_zeros() as u8;
    let facts = [view.element_type.repr, view.device.repr, view.device_index, alignment];
    let name = if view.element_name.is_empty() { 0 } else { view.element_name.as_ptr().addr() };
    let head = (view.sizes.len() as i64) << 32 | i64::from(u32::from_le_bytes(facts));
    words.extend_from_slice(&[head, name as i64]);
    words.extend_from_slice(view.sizes);
    words.extend_from_slice(view.strides);
}
