// What a frame offers to Rust: tensors, memory, libtorch's switches and its dispatcher.

#include "frame.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallBuffer.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace naiad::ffi {
namespace {

thread_local std::exception_ptr kept_exception;

DeviceType device_type(c10::Device device) {
  if (device.is_cuda()) return DeviceType::Cuda;
  if (device.is_cpu()) return DeviceType::Cpu;
  return device.is_meta() ? DeviceType::Meta : DeviceType::Other;
}

rust::Slice<const int64_t> slice(c10::IntArrayRef values) { return {values.data(), values.size()}; }

at::MemoryFormat channels_last_format(int64_t rank) {
  if (rank == 4) return at::MemoryFormat::ChannelsLast;
  return rank == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::Contiguous;
}

// For the ranks that have no such memory format.
template <typename Size>
auto channels_last_strides(c10::ArrayRef<Size> sizes) {
  c10::SmallVector<Size, 5> strides(sizes.size(), 1);
  Size stride = sizes[1];
  for (size_t dim = sizes.size() - 1; dim > 1; --dim) {
    strides[dim] = stride;
    stride = stride * sizes[dim];
  }
  strides[0] = stride;
  return strides;
}

template <typename Element, typename Convert>
IValue list_of(rust::Slice<const int64_t> integers, Convert convert) {
  c10::List<Element> list;
  list.reserve(integers.size());
  for (const int64_t integer : integers) list.push_back(convert(integer));
  return list;
}

// It is a plain list of integers if it has no symbol.
IValue symbolic_list(const Frame& frame, rust::Slice<const int64_t> codes) {
  std::vector<SymInt> sizes;
  for (const int64_t code : codes) sizes.push_back(frame.symbols.decode(code));
  return sizes;
}

IValue box(const Frame& frame, const RawValue& value) {
  switch (value.kind) {
    case ValueKind::Tensor:
      return share(value.integer);
    case ValueKind::Tensors:
      return list_of<Tensor>(value.integers, share);
    case ValueKind::Int:
      return frame.symbols.decode(value.integer);
    case ValueKind::Ints:
      if (frame.symbols.empty()) return list_of<int64_t>(value.integers, std::identity());
      return symbolic_list(frame, value.integers);
    case ValueKind::Float:
      return value.real;
    case ValueKind::Bool:
      return value.integer != 0;
    case ValueKind::Bools:
      return list_of<bool>(value.integers, [](int64_t flag) { return flag != 0; });
    case ValueKind::Text:
      return std::string(reinterpret_cast<const char*>(value.text.data()), value.text.size());
    case ValueKind::ElementType:
      return kScalarTypes.at(value.integer);
    case ValueKind::MemoryFormat:
      return channels_last_format(value.integer);
    default:
      return {};
  }
}

// A list's elements go to `room`, which then moves past them.
RawValue unbox(const Frame& frame, const IValue& value, int64_t*& room) {
  const auto integer_of = [&](const IValue& element) -> int64_t {
    if (element.isInt()) return element.toInt();
    if (element.isTensor()) return lend(element.toTensor());
    return element.isBool() ? element.toBool() : frame.symbols.encode(element.toSymInt());
  };
  RawValue raw{};
  if (value.isList()) {
    const auto elements = value.toListRef();
    raw.kind = value.isTensorList() ? ValueKind::Tensors : ValueKind::Ints;
    raw.integers = {room, elements.size()};
    for (const IValue& element : elements) *room++ = integer_of(element);
  } else if (value.isString()) {
    const std::string_view text = value.toStringView();
    raw.kind = ValueKind::Text;
    raw.text = {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
  } else if (value.isDouble() || value.isSymFloat()) {
    raw.kind = ValueKind::Float;
    raw.real = value.toSymFloat().guard_float(__FILE__, __LINE__);
  } else if (!value.isNone()) {
    raw.kind = value.isTensor() ? ValueKind::Tensor : ValueKind::Int;
    raw.integer = integer_of(value);
  }
  return raw;
}

}  // namespace

void Frame::enter(c10::Device kernel_device) {
  device = kernel_device;
  hold_device(*this);
}

void hold_device(const Frame& frame) {
  frame.allocator = c10::GetCPUAllocator();
  if (frame.device.value().is_cuda()) {
    frame.guard.reset_device(*frame.device);
    frame.allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
  }
}

void keep_exception() noexcept { kept_exception = std::current_exception(); }

void forget_exception() noexcept { kept_exception = nullptr; }

void raise(std::string_view name, const rust::Error& error) {
  if (kept_exception) std::rethrow_exception(std::exchange(kept_exception, nullptr));
  TORCH_CHECK(false, name, ": ", error.what());
}

const Frame& detached_frame() noexcept {
  thread_local const Frame frame;
  return frame;
}

size_t address(size_t tensor) noexcept {
  return reinterpret_cast<size_t>(reinterpret_cast<c10::TensorImpl*>(tensor)->storage().data());
}

void retain(size_t tensor) noexcept {
  if (tensor) c10::raw::intrusive_ptr::incref(reinterpret_cast<c10::TensorImpl*>(tensor));
}

void release(size_t tensor) noexcept { take(tensor); }

size_t unwrap_tensor(size_t wrapper) noexcept {
  return lend(*reinterpret_cast<const Tensor*>(wrapper));
}

size_t wrap_tensor(size_t tensor) noexcept {
  return reinterpret_cast<size_t>(new Tensor(take(tensor)));
}

TensorView describe(const Frame& frame, size_t address) {
  // Borrowed, which spares two atomic operations.
  Tensor tensor = take(address);
  const auto keep = c10::make_scope_exit([&] { give(std::move(tensor)); });
  TensorView view{};
  const at::ScalarType type = tensor.scalar_type();
  view.element_type = ElementType(std::ranges::find(kScalarTypes, type) - kScalarTypes.begin());
  if (view.element_type == ElementType::Other) view.element_name = c10::toString(type);
  const c10::Device device = tensor.device();
  view.device = device_type(device);
  view.device_index = device.index();
  view.is_for_gpu = tensor.key_set().has_backend(c10::BackendComponent::CUDABit);
  view.wants_gradient = wants_gradient(tensor);
  view.has_tangent = !frame.device && has_tangent(tensor);
  // The dispatcher finds no kernel for these, and says so.
  if (tensor.is_nested() || tensor.layout() != at::kStrided) return view;

  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    frame.encoded.clear();
    for (const auto numbers : {tensor.sym_sizes(), tensor.sym_strides()}) {
      for (const SymInt& number : numbers) frame.encoded.push_back(frame.symbols.encode(number));
    }
    view.sizes = slice(c10::IntArrayRef(frame.encoded).slice(0, tensor.dim()));
    view.strides = slice(c10::IntArrayRef(frame.encoded).slice(tensor.dim()));
  } else {
    view.sizes = slice(tensor.sizes());
    view.strides = slice(tensor.strides());
  }
  view.channels_last = tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
  if (frame.device && (device.is_cuda() || device.is_cpu())) {
    const c10::Storage& storage = tensor.storage();
    const size_t offset = tensor.storage_offset() * tensor.itemsize();
    view.data = reinterpret_cast<size_t>(storage.data()) + offset;
    view.capacity = storage.nbytes() - std::min(offset, storage.nbytes());
  }
  return view;
}

bool is_kernel(const Frame& frame) noexcept { return frame.device.has_value(); }

bool is_symbolic(const Frame& frame) noexcept { return !frame.symbols.empty(); }

int64_t calculate(const Frame& frame, SymbolicOperation operation, int64_t a, int64_t b) {
  const SymInt left = frame.symbols.decode(a), right = frame.symbols.decode(b);
  if (operation == SymbolicOperation::Add) return frame.symbols.encode(left + right);
  return frame.symbols.encode(operation == SymbolicOperation::Mul ? left * right : left / right);
}

// This is what at::empty does, less two trips through the dispatcher.
size_t allocate(const Frame& frame, rust::Slice<const int64_t> sizes, ElementType element_type,
                bool channels_last) {
  const c10::Device device = frame.device.value();
  const at::ScalarType type = kScalarTypes.at(size_t(element_type));
  const at::MemoryFormat format = channels_last_format(channels_last ? sizes.size() : 0);
  const bool lacks_format = channels_last && format == at::MemoryFormat::Contiguous;
  if (device.is_meta()) {
    c10::SymDimVector shape;
    for (const int64_t size : sizes) shape.push_back(frame.symbols.decode(size));
    return give(lacks_format ? at::detail::empty_strided_symint_meta(
                                   shape, channels_last_strides<SymInt>(shape), type)
                             : at::detail::empty_symint_meta(shape, type, at::kStrided, device,
                                                             false, format));
  }
  const c10::IntArrayRef shape(sizes.data(), sizes.size());
  const c10::DispatchKeySet key(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return give(lacks_format ? at::detail::empty_strided_generic(shape, channels_last_strides(shape),
                                                               frame.allocator, key, type)
                           : at::detail::empty_generic(shape, frame.allocator, key, type, format));
}

uint8_t* workspace(const Frame& frame, size_t bytes) {
  TORCH_INTERNAL_ASSERT(frame.allocator);
  frame.block.clear();
  frame.block = frame.allocator->allocate(bytes);
  return static_cast<uint8_t*>(frame.block.get());
}

Switches switches(const Frame& frame) {
  const at::Context& context = at::globalContext();
  const auto tf32 = [&](at::Float32Op op) {
    return frame.device.value().is_cuda() &&
           context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  return {.conv_tf32 = tf32(at::Float32Op::CONV),
          .matmul_tf32 = tf32(at::Float32Op::MATMUL),
          .deterministic = context.deterministicAlgorithms() || context.deterministicCuDNN()};
}

bool tunes() noexcept { return at::globalContext().benchmarkCuDNN(); }

size_t carve_out() noexcept {
  // PyTorch says that it may remove this at any time.
  return [](const auto& context) -> size_t {
    if constexpr (requires { context._SMCarveout_EXPERIMENTAL(); }) {
      return std::max(context._SMCarveout_EXPERIMENTAL().value_or(0), 0);
    }
    return 0;
  }(at::globalContext());
}

size_t stream(const Frame& frame) {
  if (!frame.device.value().is_cuda()) return 0;
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  return reinterpret_cast<size_t>(cuda.getStream(*frame.device).native_handle());
}

rust::Vec<size_t> give_tensors(Stack&& results) {
  rust::Vec<size_t> tensors;
  for (IValue& result : results) {
    if (result.isList()) {
      for (const IValue& element : result.toListRef()) tensors.push_back(give(element.toTensor()));
    } else {
      tensors.push_back(result.isNone() ? 0 : give(std::move(result).toTensor()));
    }
  }
  return tensors;
}

c10::OperatorHandle find_operator(std::string_view name) {
  thread_local ska::flat_hash_map<std::string_view, c10::OperatorHandle> known;
  if (const auto found = known.find(name); found != known.end()) return found->second;
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string base(name.substr(0, dot)),
      overload(name.substr(std::min(dot + 1, name.size())));
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str());
  return known.emplace(name, op).first->second;
}

rust::Vec<size_t> dispatch(const Frame& frame, rust::Str name,
                           rust::Slice<const RawValue> arguments) {
  const c10::OperatorHandle op = find_operator({name.data(), name.size()});
  const auto& declared = op.schema().arguments();
  TORCH_INTERNAL_ASSERT(arguments.size() <= declared.size());
  Stack stack;
  stack.reserve(declared.size());
  for (const RawValue& argument : arguments) {
    // Rust has one word for None and for an undefined tensor.
    const bool is_undefined = argument.kind == ValueKind::None &&
                              declared[stack.size()].type()->kind() == c10::TypeKind::TensorType;
    stack.push_back(is_undefined ? IValue(Tensor()) : box(frame, argument));
  }
  while (stack.size() < declared.size()) {
    stack.push_back(declared[stack.size()].default_value().value());
  }
  op.callBoxed(stack);
  return give_tensors(std::move(stack));
}

void perform_boxed(Frame& frame, bool differentiates, Stack& stack) {
  size_t elements = 0;
  for (const IValue& value : frame.arguments) {
    if (value.isList()) elements += value.toListRef().size();
  }
  c10::SmallBuffer<int64_t, 32> integers(elements);
  int64_t* room = integers.data();
  c10::SmallVector<RawValue, 20> values;
  for (const IValue& value : frame.arguments) values.push_back(unbox(frame, value, room));

  const Entry& entry = entry_of(*frame.op);
  const rust::String& name = entry.registration.name;
  const rust::Vec<size_t> results = in_rust({name.data(), name.size()}, [&] {
    return perform(frame, entry.index, differentiates, {values.data(), values.size()});
  });
  torch::jit::drop(stack, frame.arguments.size());
  const auto& returns = frame.op->schema().returns();
  if (!returns.empty() && returns[0].type()->kind() == c10::TypeKind::ListType) {
    c10::List<Tensor> list;
    list.reserve(results.size());
    for (const size_t result : results) list.push_back(take(result));
    stack.emplace_back(std::move(list));
  } else {
    for (const size_t result : results) stack.emplace_back(take(result));
  }
}

}  // namespace naiad::ffi
