//! The declarations that Rust and the C++ shim share.
//!
//! A tensor crosses as the address of its `c10::TensorImpl`, with 0 for an undefined one. One in a
//! `Vec` carries a reference that the receiver must release, and any other is borrowed.

pub(super) use shared::*;

use super::exports::*;

/// A backward formula, for a node of autograd's graph to own.
pub struct RawFormula(pub crate::ops::Formula);

#[cxx::bridge(namespace = "naiad::ffi")]
#[allow(clippy::missing_safety_doc, reason = "each asks only that its tensors be live")]
mod shared {
    enum ElementType {
        Float16,
        Bfloat16,
        Float32,
        Float64,
        Other,
    }

    enum DeviceType {
        Cpu,
        Cuda,
        Meta,
        Other,
    }

    /// The fields of a `Description`. Its slices last until the frame describes another tensor.
    struct TensorView<'a> {
        sizes: &'a [i64],
        strides: &'a [i64],
        data: usize,
        capacity: usize,
        element_type: ElementType,
        /// PyTorch's name for an `Other` element type.
        element_name: &'a str,
        device: DeviceType,
        device_index: u8,
        is_for_gpu: bool,
        channels_last: bool,
        wants_gradient: bool,
        has_tangent: bool,
    }

    enum ValueKind {
        None,
        Tensor,
        Tensors,
        Int,
        Ints,
        Float,
        Bool,
        Bools,
        Text,
        ElementType,
        /// The rank of a channels-last format, or 0 for the contiguous one.
        MemoryFormat,
    }

    /// An operator's argument. `kind` says which field holds it.
    struct RawValue<'a> {
        kind: ValueKind,
        integer: i64,
        real: f64,
        integers: &'a [i64],
        text: &'a [u8],
    }

    /// An operator for libtorch to define. A mask has one bit for each argument.
    struct Registration {
        schema: String,
        /// What its errors call it.
        name: String,
        /// Tensors that stand for none when they have no elements.
        biases: u32,
        /// Tensors that never enter the result.
        unused: u32,
        /// Tensors that autocast brings to its lower precision.
        autocast: u32,
    }

    /// The state of libtorch that a call follows.
    struct Switches {
        conv_tf32: bool,
        matmul_tf32: bool,
        deterministic: bool,
    }

    /// The rest of that state, as far as it decides which kernel of PyTorch's runs a call.
    struct AtenState<'a> {
        /// The ordinal, or -1 on the CPU.
        gpu: i32,
        /// On the CPU.
        threads: usize,
        cudnn_enabled: bool,
        mkldnn_enabled: bool,
        release: &'a str,
    }

    /// How PyTorch's own kernel would lay out a convolution's results.
    enum ResultLayout {
        Contiguous,
        ChannelsLast,
        Unknown,
    }

    enum SymbolicOperation {
        Add,
        Mul,
        FloorDiv,
    }

    extern "Rust" {
        type RawFormula;

        fn registrations() -> Vec<Registration>;
        unsafe fn perform(
            frame: &Frame,
            index: usize,
            differentiates: bool,
            arguments: &[RawValue],
        ) -> Result<Vec<usize>>;
        unsafe fn gradients(
            frame: &Frame,
            formula: &RawFormula,
            grads: Vec<usize>,
            saved: Vec<usize>,
            needs: u32,
        ) -> Result<Vec<usize>>;
        unsafe fn tune(frame: &Frame, arena: usize, shape: &[u8]) -> Result<()>;
        fn control(request: &str) -> Result<String>;

        fn routing(request: &str) -> Result<String>;
        fn follow_environment();
        fn is_enabled() -> bool;
        fn aten_index(name: &str) -> Result<usize>;
        unsafe fn intercept(
            frame: &Frame,
            index: usize,
            arguments: &[RawValue],
        ) -> Result<Vec<usize>>;
    }

    unsafe extern "C++" {
        include!("naiad/csrc/bridge.h");

        type Frame;

        fn register_operators() -> Result<()>;
        fn forget_exception();
        fn detached_frame() -> &'static Frame;

        unsafe fn retain(tensor: usize);
        unsafe fn release(tensor: usize);
        unsafe fn address(tensor: usize) -> usize;
        unsafe fn unwrap_tensor(wrapper: usize) -> usize;
        unsafe fn wrap_tensor(tensor: usize) -> usize;
        unsafe fn describe(frame: &Frame, tensor: usize) -> Result<TensorView<'_>>;

        fn is_kernel(frame: &Frame) -> bool;
        fn is_symbolic(frame: &Frame) -> bool;
        fn calculate(frame: &Frame, operation: SymbolicOperation, a: i64, b: i64) -> Result<i64>;
        fn allocate(
            frame: &Frame,
            sizes: &[i64],
            element_type: ElementType,
            channels_last: bool,
        ) -> Result<usize>;
        fn workspace(frame: &Frame, bytes: usize) -> Result<*mut u8>;
        fn switches(frame: &Frame) -> Result<Switches>;
        fn tunes() -> bool;
        fn carve_out() -> usize;
        fn stream(frame: &Frame) -> Result<usize>;

        unsafe fn dispatch(
            frame: &Frame,
            name: &'static str,
            arguments: &[RawValue],
        ) -> Result<Vec<usize>>;
        fn stay_below_autograd(frame: &Frame, stays: bool);
        fn redispatch(frame: &Frame, stand_in: &'static str) -> Result<Vec<usize>>;
        unsafe fn attach(
            frame: &Frame,
            name: &'static str,
            formula: Box<RawFormula>,
            results: &[usize],
        ) -> Result<()>;
        unsafe fn save(frame: &Frame, tensors: &[usize]) -> Result<()>;
        unsafe fn set_tangent(tensor: usize, tangent: usize) -> Result<()>;

        fn intercept_aten() -> Result<()>;
        fn request_routing(request: &str) -> Result<String>;
        fn aten_state(frame: &Frame) -> AtenState<'static>;
        fn result_layout(frame: &Frame) -> ResultLayout;
        fn hold_device(frame: &Frame) -> Result<()>;
        fn run_pytorch(frame: &Frame) -> Result<()>;
    }
}
