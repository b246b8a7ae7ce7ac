// Describes tensors to Rust, and gives a kernel what it needs from libtorch.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <exception>

#include "kernels.h"
#include "naiad/src/bridge/ffi.rs.h"

namespace naiad {

struct ffi::Workspace {
  c10::Allocator* allocator;
  mutable c10::DataPtr block;
  // Why the last request was refused. The caller should see PyTorch's own out-of-memory error.
  mutable std::exception_ptr failure;
  // A forward call's tensors, in the order of ffi::Gradients. Read only for a call with no plan.
  std::array<const Tensor*, 5> differentiable = {};
};

inline rust::Slice<const int64_t> slice(IntArrayRef values) {
  return {values.data(), values.size()};
}

// Symbols come out as meaningless numbers, which Rust does not read when told of them.
inline rust::Slice<const int64_t> slice(SymIntArrayRef values) {
  return slice(c10::asIntArrayRefUnchecked(values));
}

inline rust::Slice<const uint8_t> slice(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

inline bool is_symbolic(SymIntArrayRef sizes) {
  return std::ranges::any_of(sizes, [](const SymInt& size) { return size.is_heap_allocated(); });
}

inline ffi::ElementType element_type(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return ffi::ElementType::Float16;
    case at::kBFloat16:
      return ffi::ElementType::Bfloat16;
    case at::kFloat:
      return ffi::ElementType::Float32;
    case at::kDouble:
      return ffi::ElementType::Float64;
    default:
      return ffi::ElementType::Other;
  }
}

inline ffi::DeviceKind device_kind(c10::Device device) {
  if (device.is_cuda()) return ffi::DeviceKind::Cuda;
  if (device.is_cpu()) return ffi::DeviceKind::Cpu;
  return device.is_meta() ? ffi::DeviceKind::Meta : ffi::DeviceKind::Other;
}

inline ffi::TensorView view_of(const Tensor& tensor) {
  ffi::TensorView view{};
  if (!tensor.defined()) return view;
  view.present = true;
  view.sizes = slice(tensor.sym_sizes());
  view.strides = slice(tensor.sym_strides());
  view.element_type = element_type(tensor.scalar_type());
  if (view.element_type == ffi::ElementType::Other) {
    view.element_name = c10::toString(tensor.scalar_type());
  }
  view.device = device_kind(tensor.device());
  if (tensor.is_cuda()) view.device_index = tensor.device().index();
  if (tensor.is_cuda() || tensor.is_cpu()) {
    const c10::Storage& storage = tensor.storage();
    const size_t offset = tensor.storage_offset() * tensor.itemsize();
    view.data = reinterpret_cast<size_t>(storage.data()) + offset;
    view.capacity = storage.nbytes() - std::min(offset, storage.nbytes());
  }
  return view;
}

inline at::MemoryFormat memory_format(size_t rank, bool channels_last) {
  if (!channels_last) return at::MemoryFormat::Contiguous;
  return rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

// Calls into Rust, and raises its error under the operator's name.
template <typename Body>
auto in_rust(const char* op, Body&& body) try {
  return body();
} catch (const rust::Error& error) {
  TORCH_CHECK(false, op, ": ", error.what());
}

// One call of an operator, on the device of its first tensor.
class Call {
 public:
  Call(const char* op, const Tensor& first)
      : op_(op), device_(first.device()), dtype_(first.scalar_type()) {
    if (device_.is_cuda()) {
      guard_.reset_device(device_);
      workspace_.allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
    }
  }

  // A result. This is what at::empty does, less two trips through the dispatcher.
  Tensor allocate(SymIntArrayRef sizes, bool channels_last) const {
    const at::MemoryFormat format = memory_format(sizes.size(), channels_last);
    if (device_.is_meta()) {
      return at::detail::empty_symint_meta(sizes, dtype_, at::kStrided, device_, false, format);
    }
    const c10::DispatchKeySet key(device_.is_cuda() ? c10::DispatchKey::CUDA
                                                    : c10::DispatchKey::CPU);
    return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes), workspace_.allocator, key,
                                     dtype_, format);
  }

  // Points `view` at a copy of `tensor`, in the rare cases where no kernel can read it in place.
  void stage(ffi::TensorView& view, const Tensor& tensor, bool strides_fit = true,
             at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    if (!tensor.defined() || (strides_fit && view.data % tensor.itemsize() == 0)) return;
    view = view_of(copies_.emplace_back(tensor.clone(format)));
  }

  // The same, for a kernel that takes no strides.
  void stage_dense(ffi::TensorView& view, const Tensor& tensor,
                   at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    stage(view, tensor, !tensor.defined() || tensor.is_contiguous(format), format);
  }

  // Names the tensors that a backward pass may follow for.
  void may_differentiate(const std::array<const Tensor*, 5>& tensors) {
    workspace_.differentiable = tensors;
  }

  // Runs `kernel` under the TF32 switch of `kind`.
  template <typename Arguments>
  void run(void kernel(const Arguments&, const ffi::Settings&, const ffi::Workspace&),
           const Arguments& arguments, at::Float32Op kind) const {
    const at::Context& context = at::globalContext();
    ffi::Settings settings{};
    settings.deterministic = context.deterministicAlgorithms() || context.deterministicCuDNN();
    settings.tune = context.benchmarkCuDNN();
    if (device_.is_cuda()) {
      settings.tf32 =
          dtype_ == at::kFloat &&
          context.float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
      const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
      settings.stream = reinterpret_cast<size_t>(cuda.getStream(device_).native_handle());
    }
    try {
      in_rust(op_, [&] { kernel(arguments, settings, workspace_); });
    } catch (const c10::Error&) {
      if (workspace_.failure) std::rethrow_exception(workspace_.failure);
      throw;
    }
  }

 private:
  const char* op_;
  c10::Device device_;
  at::ScalarType dtype_;
  c10::OptionalDeviceGuard guard_;
  ffi::Workspace workspace_{c10::GetCPUAllocator(), {}, {}};
  c10::SmallVector<Tensor, 1> copies_;
};

}  // namespace naiad
