// Lets Rust call an operator through the dispatcher, so that autograd and autocast apply.

#include <ATen/core/dispatch/Dispatcher.h>

#include "naiad/src/bridge/ffi.rs.h"

namespace naiad::ffi {
namespace {

c10::IValue box(const Value& value) {
  switch (value.kind) {
    case ValueKind::Tensor:
      return *reinterpret_cast<const at::Tensor*>(value.tensor);
    case ValueKind::Int:
      return value.integer;
    case ValueKind::Ints:
      return c10::IntArrayRef(value.integers.data(), value.integers.size());
    case ValueKind::Text:
      return std::string(value.text);
    default:
      return {};
  }
}

}  // namespace

size_t call_operator(rust::Str name, rust::Slice<const Value> arguments) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(std::string(name).c_str(), "");
  const size_t expected = op.schema().arguments().size();
  TORCH_CHECK(arguments.size() == expected, op.schema().name(), ": expected ", expected,
              " arguments, got ", arguments.size());
  torch::jit::Stack stack;
  stack.reserve(expected);
  for (const Value& argument : arguments) stack.push_back(box(argument));
  op.callBoxed(stack);
  return reinterpret_cast<size_t>(new at::Tensor(std::move(stack.at(0)).toTensor()));
}

}  // namespace naiad::ffi
