//! Copies through the workspace, for tensors that a product cannot use where they lie.

use super::cost::slowest;
use super::factor::Factor;
use super::target::{Target, UNIT_BYTES, unit_elements};
use crate::backend::Sizes;
use crate::cuda::program::{Buffer, Grid, Launch, LaunchBuilder, Program};
use crate::problem::{MatrixLayout, Numerics};

const TILE: usize = 64;
const THREADS: usize = 256;

/// One dimension of a tensor.
#[derive(Debug, Clone, Copy)]
pub struct Dimension {
    pub size: usize,
    pub stride: usize,
}

impl Dimension {
    const UNIT: Self = Self { size: 1, stride: 0 };
}

/// A matrix whose rows are numbered by up to four dimensions, as the pixels of a batch are.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    buffer: Buffer,
    numerics: Numerics,
    alignment: usize,
    /// The slowest first, and any unused ones last.
    digits: [Dimension; 4],
    columns: Dimension,
}

impl Matrix {
    /// Joins the digits that adjoin, which spares the kernel a division each.
    pub fn new(
        buffer: impl Into<Buffer>,
        numerics: Numerics,
        alignment: usize,
        digits: impl IntoIterator<Item = Dimension>,
        columns: Dimension,
    ) -> Self {
        let mut joined: Vec<Dimension> = Vec::new();
        for digit in digits.into_iter().filter(|digit| digit.size > 1) {
            match joined.last_mut() {
                Some(last) if last.stride == digit.size * digit.stride => {
                    *last = Dimension { size: last.size * digit.size, ..digit };
                }
                _ => joined.push(digit),
            }
        }
        let digits = std::array::from_fn(|i| joined.get(i).copied().unwrap_or(Dimension::UNIT));
        Self { buffer: buffer.into(), numerics, alignment, digits, columns }
    }

    fn of(factor: &Factor) -> Self {
        let MatrixLayout { outer_stride, depth_stride, alignment } = factor.layout;
        let rows = Dimension { size: factor.outer, stride: outer_stride };
        let digits = [rows, Dimension::UNIT, Dimension::UNIT, Dimension::UNIT];
        let columns = Dimension { size: factor.depth, stride: depth_stride };
        Self { buffer: factor.buffer, numerics: factor.numerics, alignment, digits, columns }
    }

    /// As `[outer, depth]`, if its rows are evenly spaced.
    pub fn as_factor(&self) -> Option<Factor> {
        let Self { buffer, numerics, alignment, digits: [rows, next, ..], columns } = *self;
        let layout =
            MatrixLayout { outer_stride: rows.stride, depth_stride: columns.stride, alignment };
        let factor = Factor { buffer, numerics, outer: rows.size, depth: columns.size, layout };
        (next.size == 1).then_some(factor)
    }

    /// Whether neighbouring rows are closer in memory than neighbouring columns.
    pub fn rows_adjoin(&self) -> bool {
        let fastest = self.digits.iter().rfind(|digit| digit.size > 1);
        fastest.is_some_and(|digit| self.columns.stride > digit.stride.max(1))
    }

    fn rows(&self) -> usize {
        self.digits.iter().map(|digit| digit.size).product()
    }

    fn largest_index(&self) -> usize {
        let dimensions = self.digits.iter().chain([&self.columns]);
        let offsets = dimensions.map(|it| (it.size - 1) * it.stride);
        offsets.sum::<usize>().max(self.rows()).max(self.columns.size)
    }

    fn describe(&self, launch: &mut LaunchBuilder, pointee: &str, rows_adjoin: bool) {
        launch
            .pointer("data", pointee, self.buffer)
            .fixed("rows_adjoin", rows_adjoin.into())
            .value("rows", self.rows())
            .value("columns", self.columns.size)
            .size("column_stride", self.columns.stride)
            .divisor_list("size", &self.digits.map(|digit| digit.size)[1..])
            .size_list("stride", &self.digits.map(|digit| digit.stride));
    }
}

/// One launch of `common/packing/repack.cu`.
#[derive(Debug, Clone, Copy)]
struct Repack {
    source: Matrix,
    target: Matrix,
    /// Which way the target's lines run.
    rows_adjoin: bool,
    /// The elements of one store.
    vector: usize,
}

impl Repack {
    fn tiles(&self) -> [usize; 2] {
        [self.target.rows(), self.target.columns.size].map(|size| size.div_ceil(TILE))
    }

    fn launch(&self, follows_copy: bool, target: Target) -> Launch {
        let numerics = self.source.numerics;
        let largest = self.source.largest_index().max(self.target.largest_index());
        // Only unit strides are constants, so that layers of every size share the kernel.
        let target = Target { sizes: Sizes::Varying, ..target };
        let mut launch = target.launch("repack", "common/packing/repack.cu", numerics, largest);
        let [row_tiles, column_tiles] = self.tiles();
        let source_rows_adjoin = self.source.rows_adjoin();
        launch
            .constant("TILE", TILE)
            .constant("VECTOR", self.vector)
            .constant("TRANSPOSES", source_rows_adjoin != self.rows_adjoin)
            .constant("FOLLOWS_COPY", follows_copy)
            .nested("Source", "source", |launch| {
                self.source.describe(launch, "const Element", source_rows_adjoin);
            })
            .nested("Target", "target", |launch| {
                self.target.describe(launch, "Element", self.rows_adjoin);
            })
            .value_divisor("column_tiles", column_tiles);
        let shared_bytes = TILE * (TILE + 2) * numerics.dtype.bytes();
        launch.finish(Grid::new(row_tiles * column_tiles, THREADS, shared_bytes))
    }

    fn cycles(&self, target: Target) -> f64 {
        let tiles = self.tiles().iter().product::<usize>() as f64;
        let tile = if self.vector == 1 {
            target.costs.packing.element_tile
        } else {
            target.costs.packing.unit_tile
        };
        let elements = self.target.rows() * self.target.columns.size;
        let memory = target.memory_cycles(2 * elements * self.source.numerics.dtype.bytes());
        slowest([tiles * tile / target.gpu.multiprocessors as f64, memory])
    }
}

/// The copies around one product. They take the start of its workspace.
#[derive(Debug, Clone, Default)]
pub struct Copies {
    before: Vec<Repack>,
    after: Option<Repack>,
    /// Has their workspace, and no launches.
    reserved: Program,
}

impl Copies {
    /// A copy of a factor, with the depth adjacent and every row aligned.
    pub fn align(&mut self, factor: &Factor) -> Factor {
        self.pack(&Matrix::of(factor), false, unit_elements(factor.numerics))
    }

    /// A dense copy as `[rows, columns]`. Its lines are columns if `rows_adjoin`, and are filled
    /// with zeros to a multiple of `multiple` elements, which must be whole units.
    pub fn pack(&mut self, source: &Matrix, rows_adjoin: bool, multiple: usize) -> Factor {
        let (numerics, rows, columns) = (source.numerics, source.rows(), source.columns.size);
        let [lines, length] = if rows_adjoin { [columns, rows] } else { [rows, columns] };
        let pitch = length.next_multiple_of(multiple);
        let buffer = self.reserved.reserve(lines * pitch * numerics.dtype.bytes());
        let layout = MatrixLayout { outer_stride: pitch, depth_stride: 1, alignment: UNIT_BYTES };
        let [padded, packed] = [pitch, length].map(|depth| {
            let by_lines = Factor { buffer, numerics, outer: lines, depth, layout };
            if rows_adjoin { by_lines.transposed() } else { by_lines }
        });
        let (target, vector) = (Matrix::of(&padded), unit_elements(numerics));
        self.before.push(Repack { source: *source, target, rows_adjoin, vector });
        packed
    }

    /// Room for a result of `elements` that lies as `staged` does, and is then copied to `target`.
    pub fn unpack(&mut self, target: &Matrix, staged: &Matrix, elements: usize) -> Buffer {
        let buffer = self.reserved.reserve(elements * target.numerics.dtype.bytes());
        let (source, rows_adjoin) = (Matrix { buffer, ..*staged }, target.rows_adjoin());
        self.after = Some(Repack { source, target: *target, rows_adjoin, vector: 1 });
        buffer
    }

    pub fn bytes(&self) -> usize {
        self.reserved.workspace_bytes
    }

    /// Roughly the time that they add. Those before the product start together.
    pub fn cycles(&self, target: Target) -> f64 {
        let starts = usize::from(!self.before.is_empty()) + usize::from(self.after.is_some());
        let copies = self.before.iter().chain(&self.after);
        target.costs.packing.copy_launch * starts as f64
            + copies.map(|copy| copy.cycles(target)).sum::<f64>()
    }

    /// A program that has the copies which come before the product.
    pub fn begin(&self, target: Target) -> Program {
        let launches = self.before.iter().enumerate().map(|(i, copy)| copy.launch(i > 0, target));
        Program { launches: launches.collect(), workspace_bytes: self.bytes() }
    }

    /// Appends the copy of the result, if there is one.
    pub fn end(&self, program: &mut Program, target: Target) {
        program.launches.extend(self.after.map(|copy| copy.launch(false, target)));
    }
}
