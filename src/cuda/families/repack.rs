//! A product's factors, and the copy that makes any of them dense and aligned.

use super::{Target, UNIT_BYTES, common_power_of_two, unit_elements};
use crate::cuda::program::{Buffer, Grid, LaunchBuilder, Program};
use crate::problem::{MatmulProblem, MatrixLayout, Numerics, Operand};

/// A matrix `[outer, depth]` in device memory.
#[derive(Debug, Clone, Copy)]
pub struct Factor {
    pub buffer: Buffer,
    pub numerics: Numerics,
    pub outer: usize,
    pub depth: usize,
    pub layout: MatrixLayout,
}

impl Factor {
    /// What kernels call the factors of [`Self::of`].
    pub const NAMES: [&str; 3] = ["input", "weight", "up_weight"];

    /// `x` and the two weights. With no gate, the second weight is the first again.
    pub fn of(matmul: &MatmulProblem) -> [Self; 3] {
        let factor = |operand: Operand, outer, layout| Self {
            buffer: operand.into(),
            numerics: matmul.numerics,
            outer,
            depth: matmul.depth,
            layout,
        };
        let weight = factor(Operand::Weight, matmul.columns, matmul.weight);
        let up = matmul.up_weight.map(|layout| factor(Operand::UpWeight, matmul.columns, layout));
        [factor(Operand::Input, matmul.rows, matmul.input), weight, up.unwrap_or(weight)]
    }

    /// The same elements, with the outer index and the depth exchanged.
    pub fn transposed(&self) -> Self {
        let MatrixLayout { outer_stride, depth_stride, alignment } = self.layout;
        let layout =
            MatrixLayout { outer_stride: depth_stride, depth_stride: outer_stride, alignment };
        Self { outer: self.depth, depth: self.outer, layout, ..*self }
    }

    /// Whether neighbours along the outer index are closer in memory than those along the depth.
    pub fn lies_along_outer(&self) -> bool {
        self.outer > 1 && self.layout.depth_stride > self.layout.outer_stride.max(1)
    }

    /// The elements from its first to just past its last.
    pub fn span(&self) -> usize {
        1 + (self.outer - 1) * self.layout.outer_stride
            + (self.depth - 1) * self.layout.depth_stride
    }

    /// The most elements along the depth that one aligned access can read.
    pub fn vector(&self) -> usize {
        if self.layout.depth_stride != 1 {
            return 1;
        }
        let aligned = self.layout.alignment / self.numerics.dtype.bytes();
        let sizes = [aligned, self.depth, self.layout.outer_stride];
        common_power_of_two(unit_elements(self.numerics), sizes)
    }

    /// Gives a kernel its address and strides. Only a unit stride is a constant, so that layers of
    /// every size share the kernel.
    pub fn describe(&self, launch: &mut LaunchBuilder, name: &str) {
        launch.pointer(name, "const Element", self.buffer);
        let MatrixLayout { outer_stride, depth_stride, .. } = self.layout;
        for (axis, stride) in [("outer", outer_stride), ("depth", depth_stride)] {
            let name = format!("{name}_{axis}_stride");
            if stride == 1 {
                launch.fixed(&name, 1)
            } else {
                launch.value(&name, stride)
            };
        }
    }

    /// Appends a copy into the workspace, with the depth adjacent and every row aligned.
    pub fn repacked(&self, program: &mut Program, target: Target) -> Self {
        const TILE: usize = 64;
        let bytes = self.numerics.dtype.bytes();
        let pitch = self.depth.next_multiple_of(unit_elements(self.numerics));
        let packed = program.reserve(self.outer * pitch * bytes);
        let largest = self.span().max(self.outer * pitch);
        let mut launch = target.launch("repack", "portable/repack.cu", self.numerics, largest);
        self.describe(&mut launch, "source");
        launch
            .constant("TILE", TILE)
            .constant("TRANSPOSES", self.lies_along_outer())
            .pointer("packed", "Element", packed)
            .value("outer", self.outer)
            .value("depth", self.depth)
            .value("pitch", pitch)
            .value_divisor("depth_tiles", self.depth.div_ceil(TILE));
        let blocks = self.outer.div_ceil(TILE) * self.depth.div_ceil(TILE);
        program.launches.push(launch.finish(Grid::new(blocks, 256, TILE * (TILE + 2) * bytes)));
        let layout = MatrixLayout { outer_stride: pitch, depth_stride: 1, alignment: UNIT_BYTES };
        Self { buffer: packed, layout, ..*self }
    }
}
