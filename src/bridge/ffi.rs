//! The declarations that Rust and the C++ shim share.

use super::exports::*;

pub(crate) use shared::*;

#[cxx::bridge(namespace = "naiad::ffi")]
#[allow(clippy::missing_safety_doc, reason = "stated where each function is defined")]
mod shared {
    #[derive(Debug)]
    enum ElementType {
        Float16,
        Bfloat16,
        Float32,
        Float64,
        Other,
    }

    #[derive(Debug)]
    enum DeviceKind {
        Cpu,
        Cuda,
        Meta,
        Other,
    }

    /// A borrowed description of a tensor. All zeros stands for none.
    #[derive(Clone, Copy, Debug)]
    struct TensorView<'a> {
        present: bool,
        sizes: &'a [i64],
        strides: &'a [i64],
        /// The address of the first element.
        data: usize,
        /// The bytes of storage from there on.
        capacity: usize,
        element_type: ElementType,
        /// PyTorch's name for an `Other` element type.
        element_name: &'a str,
        device: DeviceKind,
        device_index: i8,
        channels_last: bool,
    }

    /// Which of a bilinear operator's three tensors is computed from the other two.
    #[derive(Debug)]
    enum Pass {
        Forward,
        InputGrad,
        WeightGrad,
    }

    /// A call of a convolution operator. The result is absent until the call has been checked.
    #[derive(Clone, Copy, Debug)]
    struct ConvCall<'a> {
        pass: Pass,
        /// One of the original operators: 2-D, with the weight `[C, R, S, NF]`.
        original: bool,
        /// Some sizes are `torch.compile`'s symbols, so that only the lists' lengths can be read.
        symbolic: bool,
        input: TensorView<'a>,
        weight: TensorView<'a>,
        output: TensorView<'a>,
        bias: TensorView<'a>,
        /// The whole shape of a gradient; for the original operators, `[H, W]` or `[R, S]`.
        result_size: &'a [i64],
        stride: &'a [i64],
        padding: &'a [i64],
        dilation: &'a [i64],
        groups: i64,
        activation: &'a [u8],
    }

    /// A call of `linear`, `gated_proj` or a product of their backward passes. As `ConvCall`.
    #[derive(Clone, Copy, Debug)]
    struct MatmulCall<'a> {
        pass: Pass,
        gated: bool,
        symbolic: bool,
        input: TensorView<'a>,
        weight: TensorView<'a>,
        output: TensorView<'a>,
        bias: TensorView<'a>,
        up_weight: TensorView<'a>,
        up_bias: TensorView<'a>,
        /// Further results, present when a backward pass will need them.
        pre_activation: TensorView<'a>,
        up: TensorView<'a>,
        activation: &'a [u8],
    }

    /// A call of `_epilogue_grad`. The last two fields are set once it has been checked.
    #[derive(Clone, Copy, Debug)]
    struct EpilogueGradCall<'a> {
        symbolic: bool,
        grad: TensorView<'a>,
        value: TensorView<'a>,
        up: TensorView<'a>,
        activation: &'a [u8],
        channel_dim: i64,
        /// The gradients of the value and of `up`, then their sums.
        wanted: [bool; 4],
        /// The layout that all but the sums share.
        channels_last: bool,
        results: [TensorView<'a>; 4],
    }

    /// A call of `_tune`.
    struct TuneCall<'a> {
        arena: TensorView<'a>,
        shape: &'a [u8],
    }

    /// What a valid call needs, once its result has been allocated.
    #[derive(Debug)]
    enum Work {
        /// The result is empty, or has no memory.
        Nothing,
        /// Every sum is over nothing, which leaves the bias and the activation.
        EmptySum,
        Kernel,
    }

    #[derive(Clone, Copy, Debug)]
    struct Verdict {
        work: Work,
        /// The layout of the result.
        channels_last: bool,
    }

    /// Which arguments of a forward call autograd will want the gradients of.
    #[derive(Clone, Copy, Debug)]
    struct Gradients {
        input: bool,
        weight: bool,
        bias: bool,
        up_weight: bool,
        up_bias: bool,
    }

    /// The state of libtorch that a call follows.
    #[derive(Clone, Copy, Debug)]
    struct Settings {
        tf32: bool,
        deterministic: bool,
        tune: bool,
        /// The current `CUstream` of the call's device.
        stream: usize,
    }

    enum ValueKind {
        None,
        Tensor,
        Int,
        Ints,
        Text,
    }

    /// An argument of a boxed call. `kind` says which field holds it.
    struct Value<'a> {
        kind: ValueKind,
        tensor: usize,
        integer: i64,
        integers: &'a [i64],
        text: &'a str,
    }

    extern "Rust" {
        fn check_conv(call: &ConvCall) -> Result<Verdict>;
        fn check_matmul(call: &MatmulCall) -> Result<Verdict>;
        fn check_epilogue_grad(call: &EpilogueGradCall) -> Result<Verdict>;
        fn has_even_rows(tensor: &TensorView) -> bool;
        unsafe fn run_conv(call: &ConvCall, settings: &Settings, space: &Workspace) -> Result<()>;
        unsafe fn run_matmul(
            call: &MatmulCall,
            settings: &Settings,
            space: &Workspace,
        ) -> Result<()>;
        unsafe fn run_epilogue_grad(
            call: &EpilogueGradCall,
            settings: &Settings,
            space: &Workspace,
        ) -> Result<()>;
        unsafe fn tune(call: &TuneCall, settings: &Settings, space: &Workspace) -> Result<()>;
        fn control(request: &str) -> Result<String>;
    }

    unsafe extern "C++" {
        include!("naiad/csrc/bridge.h");

        type Workspace;

        fn allocate(workspace: &Workspace, bytes: usize) -> *mut u8;
        fn wanted_gradients(workspace: &Workspace) -> Gradients;
        #[namespace = "naiad"]
        fn register_operators() -> Result<()>;
        unsafe fn call_operator(name: &str, arguments: &[Value]) -> Result<usize>;
    }
}
