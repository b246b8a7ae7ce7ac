#include "pointwise.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>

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

Tensor through_activation(const Tensor& grad, const Tensor& value, std::string_view activation) {
  if (activation == "identity") return grad;
  const Tensor x = widened(value);
  if (activation == "relu") return at::threshold_backward(grad, x, 0);
  // at::silu_backward has no derivative.
  if (activation == "silu") return x.sigmoid().mul(x.mul(x.neg().sigmoid()).add(1)).mul(grad);
  return at::gelu_backward(grad, x, gelu_approximation(activation));
}

}  // namespace

kernels::EpilogueGrads differentiable_epilogue_grad(const Tensor& grad, const Tensor& value,
                                                    const Tensor& up, std::string_view activation,
                                                    int64_t channel_dim, kernels::Wanted wanted) {
  const Tensor wide = widened(grad);
  std::array<Tensor, 4> results;
  for (size_t product = 0; product < 2; ++product) {
    if (!wanted[product] && !wanted[2 + product]) continue;
    const Tensor result =
        product == 0 ? through_activation(up.defined() ? wide.mul(up) : wide, value, activation)
                     : activate(widened(value), activation).mul(wide);
    if (wanted[product]) results[product] = result.to(grad.scalar_type());
    if (wanted[2 + product]) {
      results[2 + product] = bias_backward(result, channel_dim).to(grad.scalar_type());
    }
  }
  return std::tuple_cat(std::move(results));
}

Tensor bias_backward(const Tensor& grad, int64_t channel_dim) {
  c10::DimVector others;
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
