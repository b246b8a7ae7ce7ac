// The C++ functions that Rust calls. Their Rust side is src/bridge/ffi.rs, which says how a tensor
// crosses, and src/ops/framework.rs says what they are for.
#pragma once

#include <c10/util/Exception.h>

#include <cstddef>
#include <cstdint>

#include "rust/cxx.h"

namespace naiad::ffi {

enum class ElementType : uint8_t;
enum class ResultLayout : uint8_t;
enum class SymbolicOperation : uint8_t;
struct AtenState;
struct Frame;
struct RawFormula;
struct RawValue;
struct Switches;
struct TensorView;

// Registers every operator, unless this copy of the library or another has. Runs on loading too.
void register_operators();

// An exception cannot pass through Rust, so it waits on its thread until Rust has returned.
void keep_exception() noexcept;
void forget_exception() noexcept;

// For calls that start in Rust. It belongs to this thread.
const Frame& detached_frame() noexcept;

void retain(size_t tensor) noexcept;
void release(size_t tensor) noexcept;
// Of the first element of a tensor that `allocate` has made.
size_t address(size_t tensor) noexcept;
// From the address of an at::Tensor, and to that of a new one, which takes over a reference.
size_t unwrap_tensor(size_t wrapper) noexcept;
size_t wrap_tensor(size_t tensor) noexcept;
TensorView describe(const Frame& frame, size_t tensor);

// Whether the frame may read its tensors' memory and run problems.
bool is_kernel(const Frame& frame) noexcept;
bool is_symbolic(const Frame& frame) noexcept;
int64_t calculate(const Frame& frame, SymbolicOperation operation, int64_t a, int64_t b);
// The caller must release the tensor.
size_t allocate(const Frame& frame, rust::Slice<const int64_t> sizes, ElementType element_type,
                bool channels_last);
// Replaces the frame's block with a new one.
uint8_t* workspace(const Frame& frame, size_t bytes);
Switches switches(const Frame& frame);
bool tunes() noexcept;
size_t carve_out() noexcept;
size_t stream(const Frame& frame);

// Arguments that are left out at the end take their defaults.
rust::Vec<size_t> dispatch(const Frame& frame, rust::Str name,
                           rust::Slice<const RawValue> arguments);
void stay_below_autograd(const Frame& frame, bool stays) noexcept;
// `stand_in` is empty, or names an operator to run in the place of the frame's.
rust::Vec<size_t> redispatch(const Frame& frame, rust::Str stand_in);
void attach(const Frame& frame, rust::Str name, rust::Box<RawFormula> formula,
            rust::Slice<const size_t> results);
void save(const Frame& frame, rust::Slice<const size_t> tensors);
void set_tangent(size_t tensor, size_t tangent);

// From now on, PyTorch's own convolutions and products ask Rust whether it is enabled.
void intercept_aten();
// Calls `triton::_routing`, which may belong to another copy of the library.
rust::String request_routing(rust::Str request);
// For the frame of an intercepted call.
AtenState aten_state(const Frame& frame) noexcept;
ResultLayout result_layout(const Frame& frame) noexcept;
void run_pytorch(const Frame& frame);
// Makes the frame's device current, and lets the frame allocate there.
void hold_device(const Frame& frame);

}  // namespace naiad::ffi

namespace rust::behavior {

// How cxx turns an exception into a Rust error. Its default would keep libtorch's backtrace.
template <typename Try, typename Fail>
static void trycatch(Try&& body, Fail&& fail) noexcept try {
  body();
} catch (const c10::Error& error) {
  naiad::ffi::keep_exception();
  fail(error.what_without_backtrace());
} catch (const std::exception& error) {
  naiad::ffi::keep_exception();
  fail(error.what());
} catch (...) {
  naiad::ffi::keep_exception();
  fail("an exception of an unknown type");
}

}  // namespace rust::behavior
