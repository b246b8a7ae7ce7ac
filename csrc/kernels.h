// The operators' kernels. Each serves CPU, CUDA and meta tensors, so that the shapes and strides
// that torch.compile sees are those of a real call. The schemas are in register.cpp.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

namespace naiad {

using at::Tensor;
using c10::IntArrayRef;
using c10::SymInt;
using c10::SymIntArrayRef;
using Bias = std::optional<Tensor>;

// The bias, or an undefined tensor if there is none. One with no elements is none.
inline const Tensor& bias_or_undefined(const Bias& bias) {
  static const Tensor undefined;
  return bias && bias->defined() && bias->sym_numel().maybe_as_int() != 0 ? *bias : undefined;
}

namespace kernels {

Tensor conv_fprop(const Tensor& data, const Tensor& weight, const Bias& bias, int64_t stride_h,
                  int64_t stride_w, int64_t pad_h, int64_t pad_w);
Tensor conv_bprop(const Tensor& derror, const Tensor& weight, const Bias& bias, SymInt H, SymInt W,
                  int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w);
Tensor conv_wgrad(const Tensor& data, const Tensor& derror, const Bias& bias, SymInt R, SymInt S,
                  int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w);

Tensor conv(const Tensor& input, const Tensor& weight, const Bias& bias, IntArrayRef stride,
            IntArrayRef padding, IntArrayRef dilation, int64_t groups, std::string_view activation);
Tensor conv_input_grad(const Tensor& grad_output, const Tensor& weight, SymIntArrayRef input_size,
                       IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                       int64_t groups);
Tensor conv_weight_grad(const Tensor& input, const Tensor& grad_output, SymIntArrayRef weight_size,
                        IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                        int64_t groups);

Tensor linear(const Tensor& x, const Tensor& weight, const Bias& bias, std::string_view activation);
Tensor gated_proj(const Tensor& x, const Tensor& w1, const Tensor& w2, std::string_view activation,
                  const Bias& b1, const Bias& b2);

// `linear`, and its value before the activation.
std::tuple<Tensor, Tensor> _linear_saving(const Tensor& x, const Tensor& weight, const Bias& bias,
                                          std::string_view activation);
// `gated_proj`, and its two products with their biases.
std::tuple<Tensor, Tensor, Tensor> _gated_proj_saving(const Tensor& x, const Tensor& w1,
                                                      const Tensor& w2, std::string_view activation,
                                                      const Bias& b1, const Bias& b2);
// [..., N] times [N, K].
Tensor _linear_input_grad(const Tensor& grad_output, const Tensor& weight);
// [..., K] and [..., N] to [N, K], summed over the leading dimensions.
Tensor _linear_weight_grad(const Tensor& x, const Tensor& grad_output);

// For the gradients of the value and of `up`, then for their sums over each channel.
using Wanted = std::array<bool, 4>;
using EpilogueGrads = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// From the gradient of `act(value) * up`, or of `act(value)`. What is not wanted is undefined.
EpilogueGrads _epilogue_grad(const Tensor& grad_output, const std::optional<Tensor>& value,
                             const std::optional<Tensor>& up, std::string_view activation,
                             int64_t channel_dim, Wanted wanted);

// Tunes one line of a recording, on tensors that are cut from `arena`.
void _tune(const Tensor& arena, std::string_view shape);
std::string _control(std::string_view request);

}  // namespace kernels
}  // namespace naiad
