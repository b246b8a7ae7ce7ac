// The C++ functions that Rust calls. Their Rust side is src/bridge/ffi.rs.
#pragma once

#include <c10/util/Exception.h>

#include <cstddef>
#include <cstdint>

#include "register.h"
#include "rust/cxx.h"

namespace naiad::ffi {

struct Gradients;
struct Value;
struct Workspace;

// Replaces the workspace's block with a new one, or gives null when memory is short.
uint8_t* allocate(const Workspace& workspace, size_t bytes) noexcept;

// What the backward pass of the workspace's call will be asked for. Nothing, if it is not recorded.
Gradients wanted_gradients(const Workspace& workspace) noexcept;

// Calls an operator that returns one tensor, and gives the address of a new at::Tensor.
size_t call_operator(rust::Str name, rust::Slice<const Value> arguments);

}  // namespace naiad::ffi

namespace rust::behavior {

// How cxx turns an exception into a Rust error. Its default would keep libtorch's backtrace.
template <typename Try, typename Fail>
static void trycatch(Try&& body, Fail&& fail) noexcept try {
  body();
} catch (const c10::Error& error) {
  fail(error.what_without_backtrace());
} catch (const std::exception& error) {
  fail(error.what());
}

}  // namespace rust::behavior
