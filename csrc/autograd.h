// The operators' autograd kernels, with the arguments of those in kernels.h.
#pragma once

#include "kernels.h"

namespace naiad::autograd {

template <typename Kernel>
struct WithKeys;

template <typename Result, typename... Arguments>
struct WithKeys<Result(Arguments...)> {
  using Type = Result(c10::DispatchKeySet, Arguments...);
};

template <auto& kernel>
using KernelFor = typename WithKeys<std::remove_reference_t<decltype(kernel)>>::Type;

KernelFor<kernels::conv_fprop> conv_fprop;
KernelFor<kernels::conv_bprop> conv_bprop;
KernelFor<kernels::conv_wgrad> conv_wgrad;
KernelFor<kernels::conv> conv;
KernelFor<kernels::conv_input_grad> conv_input_grad;
KernelFor<kernels::conv_weight_grad> conv_weight_grad;
KernelFor<kernels::linear> linear;
KernelFor<kernels::gated_proj> gated_proj;
KernelFor<kernels::_linear_saving> _linear_saving;
KernelFor<kernels::_gated_proj_saving> _gated_proj_saving;
KernelFor<kernels::_linear_input_grad> _linear_input_grad;
KernelFor<kernels::_linear_weight_grad> _linear_weight_grad;
KernelFor<kernels::_epilogue_grad> _epilogue_grad;

}  // namespace naiad::autograd
