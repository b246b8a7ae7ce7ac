// The schemas, and the kernel of each for every dispatch key.

#include "register.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/op_registration.h>

#include "autograd.h"
#include "kernels.h"

// From ATen/autocast_mode.h, which includes all of ATen and would double this file's compile time.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace naiad {
namespace {

using c10::DispatchKey;

// Runs an operator in autocast's lower precision, as PyTorch does its own products.
template <DispatchKey key, c10::DeviceType device>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below_autocast(key);
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor()) *value = at::autocast::cached_cast(dtype, value->toTensor(), device);
  }
  op.callBoxed(stack);
}

// `import torch` has claimed the namespace `triton`, so TORCH_LIBRARY cannot define it.
template <typename Kernel, typename AutogradKernel>
void define(torch::RegisterOperators& registry, Kernel* kernel, AutogradKernel* autograd_kernel,
            const char* schema) {
  registry.op(
      torch::RegisterOperators::options()
          .schema(schema)
          .aliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA)
          .kernel(DispatchKey::CPU, kernel)
          .kernel(DispatchKey::CUDA, kernel)
          .kernel(DispatchKey::Meta, kernel)
          .kernel(DispatchKey::Autograd, autograd_kernel)
          .template kernel<autocast<DispatchKey::AutocastCPU, c10::kCPU>>(DispatchKey::AutocastCPU)
          .template kernel<autocast<DispatchKey::AutocastCUDA, c10::kCUDA>>(
              DispatchKey::AutocastCUDA));
}

void define_all(torch::RegisterOperators& registry) {
#define NAIAD_DEFINE(name, signature) \
  define(registry, kernels::name, autograd::name, "triton::" #name signature)

  NAIAD_DEFINE(conv_fprop,
               "(Tensor data, Tensor weight, Tensor? bias, int stride_h, int stride_w, int pad_h, "
               "int pad_w) -> Tensor");
  NAIAD_DEFINE(conv_bprop,
               "(Tensor derror, Tensor weight, Tensor? bias, SymInt H, SymInt W, int stride_h, "
               "int stride_w, int pad_h, int pad_w) -> Tensor");
  NAIAD_DEFINE(conv_wgrad,
               "(Tensor data, Tensor derror, Tensor? bias, SymInt R, SymInt S, int stride_h, "
               "int stride_w, int pad_h, int pad_w) -> Tensor");
  NAIAD_DEFINE(conv,
               "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
               "int[] dilation, int groups, str activation=\"identity\") -> Tensor");
  NAIAD_DEFINE(conv_input_grad,
               "(Tensor grad_output, Tensor weight, SymInt[] input_size, int[] stride, "
               "int[] padding, int[] dilation, int groups) -> Tensor");
  NAIAD_DEFINE(conv_weight_grad,
               "(Tensor input, Tensor grad_output, SymInt[] weight_size, int[] stride, "
               "int[] padding, int[] dilation, int groups) -> Tensor");
  NAIAD_DEFINE(
      linear,
      "(Tensor x, Tensor weight, Tensor? bias=None, str activation=\"identity\") -> Tensor");
  NAIAD_DEFINE(gated_proj,
               "(Tensor x, Tensor w1, Tensor w2, str activation=\"silu\", Tensor? b1=None, "
               "Tensor? b2=None) -> Tensor");

  NAIAD_DEFINE(_linear_saving,
               "(Tensor x, Tensor weight, Tensor? bias, str activation) -> (Tensor, Tensor)");
  NAIAD_DEFINE(_gated_proj_saving,
               "(Tensor x, Tensor w1, Tensor w2, str activation, Tensor? b1, Tensor? b2) "
               "-> (Tensor, Tensor, Tensor)");
  NAIAD_DEFINE(_linear_input_grad, "(Tensor grad_output, Tensor weight) -> Tensor");
  NAIAD_DEFINE(_linear_weight_grad, "(Tensor x, Tensor grad_output) -> Tensor");
  NAIAD_DEFINE(_epilogue_grad,
               "(Tensor grad_output, Tensor? value, Tensor? up, str activation, int channel_dim, "
               "bool[4] wanted) -> (Tensor, Tensor, Tensor, Tensor)");
#undef NAIAD_DEFINE

  // Conservative analysis keeps TorchScript from dropping or merging requests.
  registry.op(torch::RegisterOperators::options()
                  .schema("triton::_control(str request) -> str")
                  .aliasAnalysis(c10::AliasAnalysisKind::CONSERVATIVE)
                  .catchAllKernel(kernels::_control));
  registry.op(torch::RegisterOperators::options()
                  .schema("triton::_tune(Tensor(a!) arena, str shape) -> ()")
                  .aliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA)
                  .kernel(c10::DispatchKey::CPU, kernels::_tune)
                  .kernel(c10::DispatchKey::CUDA, kernels::_tune));
}

const bool registered_on_loading = (register_operators(), true);

}  // namespace

void register_operators() {
  // Never destroyed: other threads may still call operators while the process exits.
  [[maybe_unused]] static const auto* const registry = [] {
    auto* operators = new torch::RegisterOperators();
    // A second definition would abort the process.
    if (!c10::Dispatcher::singleton().findSchema({"triton::_control", ""})) define_all(*operators);
    return operators;
  }();
}

}  // namespace naiad
