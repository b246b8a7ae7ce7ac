#include "pointwise.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <c10/core/GradMode.h>

namespace naiad::pointwise {
namespace {

std::string_view gelu_approximation(std::string_view activation) {
  return activation == "gelu_tanh" ? "tanh" : "none";
}

Tensor activate(const Tensor& value, std::string_view activation) {
  if (activation == "identity") return value;
  if (activation == "relu") return value.relu();
  if (activation == "silu") return at::silu(value);
  return at::gelu(value, gelu_approximation(activation));
}

// At least float32, so that a chain of ATen calls rounds once.
Tensor widened(const Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// at::silu_backward has no derivative of its own.
Tensor differentiable_silu_backward(const Tensor& grad, const Tensor& value) {
  const Tensor x = widened(value), sigmoid = x.sigmoid();
  const Tensor slope = sigmoid.mul(x.mul(x.neg().sigmoid()).add(1));
  return slope.mul(grad).to(grad.scalar_type());
}

}  // namespace

Tensor activation_backward(const Tensor& grad, const Tensor& value, std::string_view activation) {
  if (activation == "identity") return grad;
  if (activation == "relu") return at::threshold_backward(grad, value, 0);
  if (activation == "silu") {
    return c10::GradMode::is_enabled() ? differentiable_silu_backward(grad, value)
                                       : at::silu_backward(grad, value);
  }
  return at::gelu_backward(grad, value, gelu_approximation(activation));
}

Tensor gate_backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                     std::string_view activation) {
  return activation_backward(up.mul(grad), gate, activation);
}

Tensor up_backward(const Tensor& grad, const Tensor& gate, std::string_view activation) {
  return activate(gate, activation).mul(grad);
}

Tensor bias_backward(const Tensor& grad, int64_t channel_dim) {
  c10::DimVector others;
  channel_dim = c10::maybe_wrap_dim(channel_dim, grad.dim());
  for (int64_t dim = 0; dim < grad.dim(); ++dim) {
    if (dim != channel_dim) others.push_back(dim);
  }
  // To `sum`, no dimensions means all of them.
  return others.empty() ? grad : grad.sum(others);
}

Tensor accumulate(const Tensor& first, const Tensor& second) {
  if (first.defined() && second.defined()) return first.add(second);
  return first.defined() ? first : second;
}

void fill_empty_sum(const Tensor& result, int64_t channel_dim, const Tensor& bias,
                    std::string_view activation) {
  if (bias.defined()) {
    result.transpose(channel_dim, -1).copy_(activate(bias, activation));
  } else {
    result.zero_();
  }
}

void fill_empty_gate(const Tensor& result, const Tensor& b1, const Tensor& b2,
                     std::string_view activation) {
  const auto or_zero = [&](const Tensor& bias) {
    return widened(bias.defined() ? bias : result.new_zeros({1}));
  };
  result.copy_(activate(or_zero(b1), activation).mul(or_zero(b2)));
}

}  // namespace naiad::pointwise
