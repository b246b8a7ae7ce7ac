//! A problem's launches as plain data, made with no GPU, driver or compiler.
//!
//! A launch names each value that its kernel reads. From those names come both the `Params` struct
//! that the kernel is compiled against and the bytes that fill it, so the two cannot disagree, and
//! `p.width` reads the same whether the width is a constant or a run-time value.

use std::fmt::{Display, Write};

use crate::backend::Sizes;
use crate::problem::{DType, Operand};

/// What the families need to know of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Gpu {
    /// Compute capability, as 10 × major + minor.
    pub capability: u32,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most dynamic shared memory that a block can opt in to.
    pub shared_bytes: usize,
}

impl Gpu {
    /// The system takes this much shared memory for each block.
    pub const RESERVED_BYTES: usize = 1 << 10;

    /// Whether it has `wgmma`, which later generations lack too.
    pub fn is_hopper(&self) -> bool {
        self.capability == 90
    }

    /// The architecture to compile for.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability, if self.is_hopper() { "a" } else { "" })
    }
}

/// Launches that run one after another on a stream.
#[derive(Debug, Clone, Default)]
pub struct Program {
    /// In order.
    pub launches: Vec<Launch>,
    /// Uninitialised scratch memory that the launches share.
    pub workspace_bytes: usize,
}

impl Program {
    /// Sets aside a part of the workspace.
    pub fn reserve(&mut self, bytes: usize) -> Buffer {
        let offset = self.workspace_bytes;
        self.workspace_bytes += bytes.next_multiple_of(256);
        Buffer::Workspace { offset }
    }

    /// Makes the launches so far find an operand in another buffer.
    pub fn rebind(&mut self, operand: Operand, replacement: Buffer) {
        for (_, binding) in self.launches.iter_mut().flat_map(|launch| &mut launch.bindings) {
            let (Binding::Address(buffer) | Binding::TensorMap(TensorMap { buffer, .. })) = binding;
            if *buffer == operand.into() {
                *buffer = replacement;
            }
        }
    }
}

/// Device memory whose address is known only at the call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Buffer {
    /// One of the call's tensors.
    Operand(Operand),
    /// A part of the workspace.
    Workspace {
        /// In bytes.
        offset: usize,
    },
}

impl From<Operand> for Buffer {
    fn from(operand: Operand) -> Self {
        Self::Operand(operand)
    }
}

/// A TMA descriptor. It swizzles lines of 32, 64 or 128 bytes, and reads zeros out of bounds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorMap {
    /// The tensor.
    pub buffer: Buffer,
    /// Its element type.
    pub dtype: DType,
    /// Loads round float32 to TF32.
    pub rounds_to_tf32: bool,
    /// Its extents, innermost first.
    pub sizes: Vec<usize>,
    /// In bytes, for every dimension but the innermost.
    pub strides: Vec<usize>,
    /// The extents of the box that one instruction moves: with windows, channels and windows.
    pub tile: Vec<usize>,
    /// In tiled mode, the step between the lines of a box, along the second dimension.
    pub line_step: usize,
    /// For im2col mode, the axes between the channels and the images. Empty for tiled mode.
    pub windows: Vec<WindowAxis>,
}

impl TensorMap {
    /// The bytes between two gaps in what is read. L2 should fetch no more than that at once.
    pub fn unbroken_bytes(&self) -> usize {
        let line = self.sizes[0] * self.dtype.bytes();
        let has_gaps = self.strides.first().is_some_and(|&pitch| pitch >= line + 64)
            || self.line_step > 1
            || self.windows.first().is_some_and(|axis| axis.step > 1);
        if has_gaps { line } else { usize::MAX }
    }
}

/// Where the corners of a convolution's windows lie along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WindowAxis {
    /// The first, from the axis's first element.
    pub lower: isize,
    /// The furthest that the last may lie, from the axis's last element.
    pub upper: isize,
    /// From one to the next.
    pub step: usize,
}

/// A part of a kernel's parameters that is filled at each call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Binding {
    /// 8 bytes.
    Address(Buffer),
    /// 128 bytes, aligned to 64.
    TensorMap(TensorMap),
}

/// All that decides a kernel's machine code, apart from the compiler and the architecture.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The `extern "C"` entry, which takes one `Params`.
    pub name: String,
    /// The translation unit. It includes files of [`sources`](super::families::sources).
    pub source: String,
}

/// One launch of one kernel, on a grid of one dimension.
#[derive(Debug, Clone)]
pub struct Launch {
    /// What runs.
    pub kernel: Kernel,
    /// How it is spread over the GPU.
    pub grid: Grid,
    /// The kernel's `Params`, with zeros where the bindings go.
    pub parameters: Vec<u8>,
    /// Each with its offset in `parameters`.
    pub bindings: Vec<(usize, Binding)>,
}

/// The shape of a launch.
///
/// Every kernel calls `await_prior_grid` before it touches global memory, so on sm_90 and later it
/// is launched with programmatic stream serialisation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// A multiple of `cluster`.
    pub blocks: usize,
    /// In each block.
    pub threads: usize,
    /// Blocks in each cluster; 1 for none.
    pub cluster: usize,
    /// Dynamic shared memory for each block. No kernel has any other.
    pub shared_bytes: usize,
}

impl Grid {
    /// A grid with no clusters.
    pub fn new(blocks: usize, threads: usize, shared_bytes: usize) -> Self {
        Self { blocks, threads, cluster: 1, shared_bytes }
    }
}

/// Collects a launch's named values.
#[derive(Debug)]
pub struct LaunchBuilder {
    name: String,
    file: &'static str,
    sizes: Sizes,
    wide: bool,
    constants: String,
    members: String,
    declarations: String,
    parameters: Vec<u8>,
    alignment: usize,
    bindings: Vec<(usize, Binding)>,
}

impl LaunchBuilder {
    /// Starts a launch of the kernel in `file`, which profilers will show as `naiad_{name}`. Its
    /// `Index` type has 32 bits if that holds twice `largest_index`, and otherwise 64.
    pub fn new(name: &str, file: &'static str, sizes: Sizes, largest_index: usize) -> Self {
        Self {
            name: format!("naiad_{name}"),
            file,
            sizes,
            wide: largest_index >= 1 << 30,
            constants: String::new(),
            members: String::new(),
            declarations: String::new(),
            parameters: Vec::new(),
            alignment: 1,
            bindings: Vec::new(),
        }
    }

    /// Names a type.
    pub fn alias(&mut self, name: &str, of: &str) -> &mut Self {
        line(&mut self.constants, format_args!("using {name} = {of};"));
        self
    }

    /// Defines a macro, for text that a template cannot supply.
    pub fn define(&mut self, name: &str, text: impl Display) -> &mut Self {
        line(&mut self.constants, format_args!("#define {name} {text}"));
        self
    }

    /// Names a constant, whose text is a C++ expression.
    pub fn constant(&mut self, name: &str, value: impl Display) -> &mut Self {
        line(&mut self.constants, format_args!("constexpr auto {name} = {value};"));
        self
    }

    /// Adds code that follows `Params`, and comes before the kernel's file.
    pub fn declare(&mut self, code: impl Display) -> &mut Self {
        line(&mut self.declarations, format_args!("{code}"));
        self
    }

    /// Adds a run-time `Index`.
    pub fn value(&mut self, name: &str, value: usize) -> &mut Self {
        let bytes = (value as u64).to_le_bytes();
        let width = if self.wide { 8 } else { 4 };
        self.field("Index", name, &bytes[..width], width);
        self
    }

    /// Adds an `Index` that is a constant when sizes are fixed. 0 and 1 always are: they mark unused
    /// axes and adjacent elements, which a new image size does not change.
    pub fn size(&mut self, name: &str, value: usize) -> &mut Self {
        if self.is_constant(value) { self.fixed(name, value) } else { self.value(name, value) }
    }

    /// Adds an `Index` that is always a constant.
    pub fn fixed(&mut self, name: &str, value: usize) -> &mut Self {
        line(&mut self.members, format_args!("  static constexpr Index {name} = {value};"));
        self
    }

    /// Adds a run-time size that the kernel divides by.
    pub fn value_divisor(&mut self, name: &str, value: usize) -> &mut Self {
        if self.wide {
            return self.value(name, value);
        }
        self.field("Divisor", name, divisor_words(value).map(u32::to_le_bytes).as_flattened(), 4);
        self
    }

    /// As [`Self::size`], for a size that the kernel divides by.
    pub fn size_divisor(&mut self, name: &str, value: usize) -> &mut Self {
        if self.is_constant(value) {
            self.fixed(name, value)
        } else {
            self.value_divisor(name, value)
        }
    }

    /// Adds `name(i)`, a list of constants. The kernel calls it with a constant `i`.
    pub fn fixed_list(&mut self, name: &str, values: &[impl ToString]) -> &mut Self {
        self.list("static constexpr DEVICE Index", name, values.iter().map(ToString::to_string), "")
    }

    /// Adds an array of words, for a table that the kernel indexes at run time.
    pub fn table(&mut self, name: &str, words: &[u32]) -> &mut Self {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.field("u32", &format!("{name}[{}]", words.len()), &bytes, 4);
        self
    }

    /// Adds `name(i)`, a list of sizes.
    pub fn size_list(&mut self, name: &str, values: &[usize]) -> &mut Self {
        for (i, &value) in values.iter().enumerate() {
            self.size(&format!("{name}_{i}"), value);
        }
        self.list("DEVICE Index", name, (0..values.len()).map(|i| format!("{name}_{i}")), "const")
    }

    /// Adds `name(i)`, a list of sizes that the kernel divides by.
    pub fn divisor_list(&mut self, name: &str, values: &[usize]) -> &mut Self {
        if self.wide || self.sizes == Sizes::Fixed {
            return self.size_list(name, values);
        }
        let mut items = Vec::new();
        for (i, &value) in values.iter().enumerate() {
            items.push(if value == 1 { "Divisor{1, 0, 0}".into() } else { format!("{name}_{i}") });
            if value > 1 {
                self.value_divisor(&items[i], value);
            }
        }
        self.list("DEVICE Divisor", name, items.into_iter(), "const")
    }

    /// Adds `name(i)`, a tensor's strides. The first is a run-time value, as the batch is.
    pub fn strides(&mut self, name: &str, strides: &[usize]) -> &mut Self {
        self.value(&format!("{name}_0"), strides[0]);
        for (i, &stride) in strides.iter().enumerate().skip(1) {
            self.size(&format!("{name}_{i}"), stride);
        }
        self.list("DEVICE Index", name, (0..strides.len()).map(|i| format!("{name}_{i}")), "const")
    }

    /// Adds a struct of the values that `describe` adds, as the member `name` of the type `kind`.
    pub fn nested(
        &mut self,
        kind: &str,
        name: &str,
        describe: impl FnOnce(&mut Self),
    ) -> &mut Self {
        let start = self.parameters.len().next_multiple_of(8);
        self.parameters.resize(start, 0);
        self.alignment = self.alignment.max(8);
        line(&mut self.members, format_args!("  struct alignas(8) {kind} {{"));
        describe(self);
        line(&mut self.members, format_args!("  }} {name};"));
        self.parameters.resize(self.parameters.len().next_multiple_of(8).max(start + 8), 0);
        self
    }

    /// Adds a pointer to `pointee`.
    pub fn pointer(&mut self, name: &str, pointee: &str, buffer: impl Into<Buffer>) -> &mut Self {
        let offset = self.field(&format!("{pointee}*"), name, &[0; 8], 8);
        self.bindings.push((offset, Binding::Address(buffer.into())));
        self
    }

    /// Adds an array of TMA descriptors.
    pub fn tensor_maps(&mut self, name: &str, maps: Vec<TensorMap>) -> &mut Self {
        let array = format!("{name}[{}]", maps.len());
        let first = self.field("TensorMap", &array, &vec![0; 128 * maps.len()], 64);
        let bind = |(i, map)| (first + 128 * i, Binding::TensorMap(map));
        self.bindings.extend(maps.into_iter().enumerate().map(bind));
        self
    }

    /// Ends the description. The kernel sees the grid's `THREADS`, `CLUSTER` and `SHARED_BYTES`.
    pub fn finish(mut self, grid: Grid) -> Launch {
        self.constant("THREADS", grid.threads)
            .constant("CLUSTER", grid.cluster)
            .constant("SHARED_BYTES", grid.shared_bytes);
        let Self { name, file, constants, members, declarations, mut parameters, bindings, .. } =
            self;
        parameters.resize(parameters.len().next_multiple_of(self.alignment), 0);
        let index = if self.wide { "long long" } else { "int" };
        let source = format!(
            "#include \"common/types.cuh\"\n#define KERNEL_NAME {name}\nusing Index = {index};\n\
             {constants}struct Params {{\n{members}}};\n\
             static_assert(sizeof(Params) == {}, \"the host lays out Params differently\");\n\
             {declarations}#include \"{file}\"\n",
            parameters.len()
        );
        Launch { kernel: Kernel { name, source }, grid, parameters, bindings }
    }

    fn is_constant(&self, size: usize) -> bool {
        self.sizes == Sizes::Fixed || size <= 1
    }

    fn list(
        &mut self,
        kind: &str,
        name: &str,
        items: impl DoubleEndedIterator<Item = String> + ExactSizeIterator,
        qualifier: &str,
    ) -> &mut Self {
        let mut items = items.enumerate().rev();
        let last = items.next().map(|(_, item)| item).unwrap_or_default();
        let choice = items.fold(last, |rest, (i, item)| format!("i == {i} ? {item} : {rest}"));
        let body = format_args!("  {kind} {name}(int i) {qualifier} {{ return {choice}; }}");
        line(&mut self.members, body);
        self
    }

    fn field(&mut self, kind: &str, name: &str, bytes: &[u8], alignment: usize) -> usize {
        line(&mut self.members, format_args!("  {kind} {name};"));
        let offset = self.parameters.len().next_multiple_of(alignment);
        self.parameters.resize(offset, 0);
        self.parameters.extend_from_slice(bytes);
        self.alignment = self.alignment.max(alignment);
        offset
    }
}

/// Granlund and Montgomery: n / d = (mulhi(n, multiplier) + n) >> shift, for n < 2^31.
fn divisor_words(divisor: usize) -> [u32; 3] {
    let shift = divisor.next_power_of_two().trailing_zeros();
    let multiplier = (((1u64 << shift) - divisor as u64) << 32) / divisor as u64 + 1;
    [divisor as u32, multiplier as u32, shift]
}

fn line(text: &mut String, content: std::fmt::Arguments<'_>) {
    writeln!(text, "{content}").expect("writing to a string cannot fail");
}
