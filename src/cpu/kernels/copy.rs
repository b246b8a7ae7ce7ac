//! Strided copies that convert as they go. All packing, staging and storing is one of these.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::any::Any;
use std::ffi::c_void;

use crate::cpu::simd::{Element, MAX_LANES, Real, Simd};
use crate::problem::DType;

/// An address in a tensor.
#[derive(Debug, Clone, Copy)]
pub struct Elements {
    pub address: *mut c_void,
    pub dtype: DType,
}

impl Elements {
    /// An address in scratch.
    pub fn of<R: Element>(address: *mut R) -> Self {
        Self { address: address.cast(), dtype: R::DTYPE }
    }

    /// The address `offset` elements further on.
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_byte_add(offset * self.dtype.bytes()), ..self }
    }

    /// Writes `count` zeros.
    ///
    /// # Safety
    /// The elements must be valid to write.
    pub unsafe fn clear(self, count: usize) {
        // SAFETY: the caller vouches for the elements, and zero bits are zero in every type.
        unsafe { self.address.cast::<u8>().write_bytes(0, count * self.dtype.bytes()) }
    }
}

// SAFETY: an address alone does nothing. The tasks that share one write disjoint elements.
unsafe impl Sync for Elements {}

/// One dimension of a copy, with its strides in elements.
#[derive(Debug, Clone, Copy)]
pub struct Dim {
    pub len: usize,
    pub from: usize,
    pub to: usize,
}

impl Dim {
    /// The most dimensions of a copy.
    pub const MAX: usize = 6;
    pub const UNIT: Self = Self::run(1);

    /// Contiguous on both sides.
    pub const fn run(len: usize) -> Self {
        Self { len, from: 1, to: 1 }
    }

    /// The dimensions of a box, and two more.
    pub fn of_box(
        shape: [usize; 4],
        from: [usize; 4],
        to: [usize; 4],
        [a, b]: [Self; 2],
    ) -> [Self; 6] {
        let dim = |axis| Self { len: shape[axis], from: from[axis], to: to[axis] };
        [dim(3), dim(2), dim(1), dim(0), a, b]
    }
}

/// Copies three dimensions, the first innermost.
pub type CopyKernel = unsafe fn(*const u8, *mut u8, &[Dim; 3]);

/// A copy whose dimensions are merged where they can be, and ordered for the kernel.
pub struct StridedCopy {
    kernel: CopyKernel,
    element_bytes: [usize; 2],
    dims: [Dim; Dim::MAX],
    count: usize,
}

impl StridedCopy {
    pub fn new(kernel: CopyKernel, element_bytes: [usize; 2], given: &[Dim]) -> Self {
        let mut sorted = [Dim::UNIT; Dim::MAX];
        let sorted = &mut sorted[..given.len()];
        sorted.copy_from_slice(given);
        sorted.sort_unstable_by_key(|dim| dim.to);

        let (mut dims, mut count) = ([Dim::UNIT; Dim::MAX], 0);
        for dim in sorted.iter().filter(|dim| dim.len != 1) {
            match dims[..count].last_mut() {
                Some(last) if (dim.from, dim.to) == (last.len * last.from, last.len * last.to) => {
                    last.len *= dim.len;
                }
                _ => (dims[count], count) = (*dim, count + 1),
            }
        }
        // The dimension that is contiguous in the source comes next, for a transposition.
        if dims[0].from != 1
            && let Some(index) = dims[..count].iter().position(|dim| dim.from == 1)
        {
            dims[1..=index].rotate_right(1);
        }
        Self { kernel, element_bytes, dims, count }
    }

    /// # Safety
    /// Both sides must be valid from their first element to their last, and must not overlap.
    pub unsafe fn run(&self, from: *const u8, to: *mut u8) {
        // SAFETY: passed on to the caller.
        unsafe { self.run_inner(from, to, self.count) }
    }

    /// Copies the first `count` dimensions.
    unsafe fn run_inner(&self, from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: the offsets stay within the dimensions that the caller vouches for.
        unsafe {
            if count <= 3 {
                return (self.kernel)(from, to, &[self.dims[0], self.dims[1], self.dims[2]]);
            }
            let (dim, [from_bytes, to_bytes]) = (self.dims[count - 1], self.element_bytes);
            for index in 0..dim.len {
                let from = from.add(index * dim.from * from_bytes);
                self.run_inner(from, to.add(index * dim.to * to_bytes), count - 1);
            }
        }
    }
}

pub unsafe fn kernel<S: Simd, A: Element<Real = S::Real>, B: Element<Real = S::Real>>(
    from: *const u8,
    to: *mut u8,
    &[inner, middle, outer]: &[Dim; 3],
) {
    // SAFETY: a table is used only where its instructions exist, and the offsets stay within the
    // dimensions that the caller vouches for.
    unsafe {
        S::enter(
            #[inline(always)]
            |simd| {
                for index in 0..outer.len {
                    let from = from.cast::<A>().add(index * outer.from);
                    let to = to.cast::<B>().add(index * outer.to);
                    match (inner.from, inner.to) {
                        (1, 1) => rows(simd, from, to, inner.len, middle),
                        (0, 1) => repeated(simd, from, to, inner.len, middle),
                        (2, 1) => alternate_rows(simd, from, to, inner.len, middle),
                        (_, 1) if middle.from == 1 && inner.len.min(middle.len) > 2 => {
                            transposed(simd, from, to, inner, middle);
                        }
                        _ if inner.len < 4 => one_by_one(from, to, middle, inner),
                        _ => one_by_one(from, to, inner, middle),
                    }
                }
            },
        );
    }
}

/// Between float64 and a narrower type, which no vector here holds together.
pub unsafe fn scalar_kernel<A: Element, B: Element>(
    from: *const u8,
    to: *mut u8,
    &[inner, middle, outer]: &[Dim; 3],
) {
    for index in 0..outer.len {
        // SAFETY: the offsets stay within the dimensions that the caller vouches for.
        unsafe {
            let from = from.cast::<A>().add(index * outer.from);
            one_by_one(from, to.cast::<B>().add(index * outer.to), inner, middle);
        }
    }
}

/// Rows that repeat one element of the source.
#[inline(always)]
unsafe fn repeated<S: Simd, A: Element<Real = S::Real>, B: Element<Real = S::Real>>(
    simd: S,
    from: *const A,
    to: *mut B,
    len: usize,
    rows: Dim,
) {
    // SAFETY: every access lies within a row.
    unsafe {
        for row in 0..rows.len {
            let value = simd.splat(from.add(row * rows.from).read_unaligned().widen());
            for start in (0..len).step_by(S::LANES) {
                simd.store_first(to.add(row * rows.to + start), value, S::LANES.min(len - start));
            }
        }
    }
}

/// Rows that are contiguous on both sides.
#[inline(always)]
unsafe fn rows<S: Simd, A: Element<Real = S::Real>, B: Element<Real = S::Real>>(
    simd: S,
    from: *const A,
    to: *mut B,
    len: usize,
    rows: Dim,
) {
    // SAFETY: every access lies within a row.
    unsafe {
        for row in 0..rows.len {
            let (from, to) = (from.add(row * rows.from), to.add(row * rows.to));
            if len < S::LANES {
                simd.store_first(to, simd.load_first(from, len), len);
                continue;
            }
            // The last vector may overlap the one before.
            let (mut start, last) = (0, len - S::LANES);
            while start < last {
                simd.store(to.add(start), simd.load(from.add(start)));
                start += S::LANES;
            }
            simd.store(to.add(last), simd.load(from.add(last)));
        }
    }
}

/// Rows that take every second element of the source.
#[inline(always)]
unsafe fn alternate_rows<S: Simd, A: Element<Real = S::Real>, B: Element<Real = S::Real>>(
    simd: S,
    from: *const A,
    to: *mut B,
    len: usize,
    rows: Dim,
) {
    // SAFETY: reads stop at a row's last element, so the skipped ones lie within the source too.
    unsafe {
        for row in 0..rows.len {
            for start in (0..len).step_by(S::LANES) {
                let count = S::LANES.min(len - start);
                let (from, span) = (from.add(row * rows.from + 2 * start), 2 * count - 1);
                let split = span.min(S::LANES);
                let low = simd.load_first(from, split);
                let high = simd.load_first(from.add(split), span - split);
                simd.store_first(to.add(row * rows.to + start), simd.evens(low, high), count);
            }
        }
    }
}

/// `written` is contiguous in the destination, and `read` in the source.
#[inline(always)]
unsafe fn transposed<S: Simd, A: Element<Real = S::Real>, B: Element<Real = S::Real>>(
    simd: S,
    from: *const A,
    to: *mut B,
    written: Dim,
    read: Dim,
) {
    for row in (0..written.len).step_by(S::LANES) {
        let height = S::LANES.min(written.len - row);
        for column in (0..read.len).step_by(S::LANES) {
            let width = S::LANES.min(read.len - column);
            let mut square = [simd.zero(); MAX_LANES];
            // SAFETY: `height` and `width` keep every access within the dimensions.
            unsafe {
                let from = from.add(row * written.from + column);
                for i in 0..S::LANES {
                    square[i] = simd.load_first(from.add(i.min(height - 1) * written.from), width);
                }
                simd.transpose(&mut square);
                let to = to.add(column * read.to + row);
                for i in 0..S::LANES {
                    if i < width {
                        simd.store_first(to.add(i * read.to), square[i], height);
                    }
                }
            }
        }
    }
}

#[inline(never)]
unsafe fn one_by_one<A: Element, B: Element>(from: *const A, to: *mut B, inner: Dim, rows: Dim) {
    for row in 0..rows.len {
        for index in 0..inner.len {
            // SAFETY: the offsets stay within the dimensions.
            unsafe {
                let value = from.add(row * rows.from + index * inner.from).read_unaligned();
                *to.add(row * rows.to + index * inner.to) = B::narrow(convert(value.widen()));
            }
        }
    }
}

/// Keeps every bit between equal types, as a pair of bfloat16 values needs.
#[inline(always)]
fn convert<A: Real, B: Real>(value: A) -> B {
    let same = (&value as &dyn Any).downcast_ref().copied();
    same.unwrap_or_else(|| B::from_f64(value.into()))
}
