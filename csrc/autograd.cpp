// Each kernel runs its operator below autograd, then records a node if a gradient may be wanted.
// Empty and unused biases stop here: on another device they would confuse the keys below.

#include "autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "formulas.h"

namespace naiad::autograd {
namespace {

using c10::DispatchKeySet;
using torch::autograd::set_history;

const Tensor kNone;

template <typename Handle, typename... Arguments>
auto below_autograd(const Handle& op, DispatchKeySet keys, Arguments&&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_autograd_keyset, std::forward<Arguments>(arguments)...);
}

// Whether `bias` is given but stands for none, so that the call must be dispatched without it.
bool is_placeholder(const Bias& bias) { return bias && !bias_or_undefined(bias).defined(); }

bool is_smooth(std::string_view activation) {
  return activation != "identity" && activation != "relu";
}

// Records a pass. `tensors` holds its result in the role `computed`, and in kActivated the value
// before a smooth activation if the pass returned that too.
template <typename Passes>
void record(Passes passes, Role computed, const Tensors& tensors,
            std::string_view activation = "identity") {
  const Tensor& result = tensors[computed];
  if constexpr (std::is_same_v<Passes, Convolution>) {
    passes.input_size = c10::SymDimVector(tensors[kInput].sym_sizes());
    passes.weight_size = c10::SymDimVector(tensors[kWeight].sym_sizes());
  }
  const auto edge = [&](Role role) -> const Tensor& {
    return role == computed ? kNone : tensors[role];
  };
  const auto node =
      make_node(PassFormula<Passes>{std::move(passes), computed, std::string(activation),
                                    result.suggest_memory_format()},
                edge(kInput), edge(kWeight), edge(kOutput), edge(kBias));
  set_history(result, node);

  const bool recomputes = is_smooth(activation) && !tensors[kActivated].defined();
  for (const Role role : kFactors) {
    if (role == computed) continue;
    // A factor is needed for the gradient of the other one.
    const size_t other = kInput + kWeight + kOutput - computed - role;
    if (recomputes || node->should_compute_output(other)) node->save_input(role, tensors[role]);
  }
  if (recomputes) {
    node->save_input(kBias, tensors[kBias]);
  } else if (tensors[kActivated].defined()) {
    set_history(tensors[kActivated], node);
    node->save_output(kActivated, tensors[kActivated]);
  } else if (activation == "relu") {
    node->save_output(kActivated, result);
  }
}

Convolution original(IntArrayRef stride, IntArrayRef padding) {
  return {.original = true, .stride = c10::DimVector(stride), .padding = c10::DimVector(padding)};
}

Convolution general(IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups) {
  return {.stride = c10::DimVector(stride),
          .padding = c10::DimVector(padding),
          .dilation = c10::DimVector(dilation),
          .groups = groups};
}

}  // namespace

Tensor conv_fprop(DispatchKeySet keys, const Tensor& data, const Tensor& weight, const Bias& bias,
                  int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  const auto& op = NAIAD_OP(conv_fprop);
  if (is_placeholder(bias)) return op.call(data, weight, {}, stride_h, stride_w, pad_h, pad_w);
  const Tensor& b = bias_or_undefined(bias);
  const bool recorded = needs_node("triton::conv_fprop", data, weight, b);
  Tensor output = below_autograd(op, keys, data, weight, bias, stride_h, stride_w, pad_h, pad_w);
  if (recorded) {
    record(original({stride_h, stride_w}, {pad_h, pad_w}), kOutput, {data, weight, output, b});
  }
  return output;
}

Tensor conv_bprop(DispatchKeySet keys, const Tensor& derror, const Tensor& weight, const Bias& bias,
                  SymInt H, SymInt W, int64_t stride_h, int64_t stride_w, int64_t pad_h,
                  int64_t pad_w) {
  const auto& op = NAIAD_OP(conv_bprop);
  if (bias) return op.call(derror, weight, {}, H, W, stride_h, stride_w, pad_h, pad_w);
  const bool recorded = needs_node("triton::conv_bprop", derror, weight);
  Tensor data =
      below_autograd(op, keys, derror, weight, bias, H, W, stride_h, stride_w, pad_h, pad_w);
  if (recorded) {
    record(original({stride_h, stride_w}, {pad_h, pad_w}), kInput, {data, weight, derror});
  }
  return data;
}

Tensor conv_wgrad(DispatchKeySet keys, const Tensor& data, const Tensor& derror, const Bias& bias,
                  SymInt R, SymInt S, int64_t stride_h, int64_t stride_w, int64_t pad_h,
                  int64_t pad_w) {
  const auto& op = NAIAD_OP(conv_wgrad);
  if (bias) return op.call(data, derror, {}, R, S, stride_h, stride_w, pad_h, pad_w);
  const bool recorded = needs_node("triton::conv_wgrad", data, derror);
  Tensor weight =
      below_autograd(op, keys, data, derror, bias, R, S, stride_h, stride_w, pad_h, pad_w);
  if (recorded) {
    record(original({stride_h, stride_w}, {pad_h, pad_w}), kWeight, {data, weight, derror});
  }
  return weight;
}

Tensor conv(DispatchKeySet keys, const Tensor& input, const Tensor& weight, const Bias& bias,
            IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
            std::string_view activation) {
  const auto& op = NAIAD_OP(conv);
  if (is_placeholder(bias)) {
    return op.call(input, weight, {}, stride, padding, dilation, groups, activation);
  }
  const Tensor& b = bias_or_undefined(bias);
  const bool recorded = needs_node("triton::conv", input, weight, b);
  Tensor output =
      below_autograd(op, keys, input, weight, bias, stride, padding, dilation, groups, activation);
  if (recorded) {
    record(general(stride, padding, dilation, groups), kOutput, {input, weight, output, b},
           activation);
  }
  return output;
}

Tensor conv_input_grad(DispatchKeySet keys, const Tensor& grad_output, const Tensor& weight,
                       SymIntArrayRef input_size, IntArrayRef stride, IntArrayRef padding,
                       IntArrayRef dilation, int64_t groups) {
  const bool recorded = needs_node("triton::conv_input_grad", grad_output, weight);
  Tensor input = below_autograd(NAIAD_OP(conv_input_grad), keys, grad_output, weight, input_size,
                                stride, padding, dilation, groups);
  if (recorded) {
    record(general(stride, padding, dilation, groups), kInput, {input, weight, grad_output});
  }
  return input;
}

Tensor conv_weight_grad(DispatchKeySet keys, const Tensor& input, const Tensor& grad_output,
                        SymIntArrayRef weight_size, IntArrayRef stride, IntArrayRef padding,
                        IntArrayRef dilation, int64_t groups) {
  const bool recorded = needs_node("triton::conv_weight_grad", input, grad_output);
  Tensor weight = below_autograd(NAIAD_OP(conv_weight_grad), keys, input, grad_output, weight_size,
                                 stride, padding, dilation, groups);
  if (recorded) {
    record(general(stride, padding, dilation, groups), kWeight, {input, weight, grad_output});
  }
  return weight;
}

Tensor linear(DispatchKeySet keys, const Tensor& x, const Tensor& weight, const Bias& bias,
              std::string_view activation) {
  const auto& op = NAIAD_OP(linear);
  if (is_placeholder(bias)) return op.call(x, weight, {}, activation);
  const Tensor& b = bias_or_undefined(bias);
  const bool recorded = needs_node("triton::linear", x, weight, b);
  if (recorded && is_smooth(activation)) {
    return std::get<0>(_linear_saving(keys, x, weight, bias, activation));
  }
  Tensor output = below_autograd(op, keys, x, weight, bias, activation);
  if (recorded) record(Product{}, kOutput, {x, weight, output, b}, activation);
  return output;
}

std::tuple<Tensor, Tensor> _linear_saving(DispatchKeySet keys, const Tensor& x,
                                          const Tensor& weight, const Bias& bias,
                                          std::string_view activation) {
  const Tensor& b = bias_or_undefined(bias);
  const bool recorded = needs_node("triton::linear", x, weight, b);
  auto results = below_autograd(NAIAD_OP(_linear_saving), keys, x, weight, bias, activation);
  const auto& [output, pre_activation] = results;
  if (recorded) record(Product{}, kOutput, {x, weight, output, b, pre_activation}, activation);
  return results;
}

Tensor _linear_input_grad(DispatchKeySet keys, const Tensor& grad_output, const Tensor& weight) {
  const bool recorded = needs_node("triton::linear", grad_output, weight);
  Tensor x = below_autograd(NAIAD_OP(_linear_input_grad), keys, grad_output, weight);
  if (recorded) record(Product{}, kInput, {x, weight, grad_output});
  return x;
}

Tensor _linear_weight_grad(DispatchKeySet keys, const Tensor& x, const Tensor& grad_output) {
  const bool recorded = needs_node("triton::linear", x, grad_output);
  Tensor weight = below_autograd(NAIAD_OP(_linear_weight_grad), keys, x, grad_output);
  if (recorded) record(Product{}, kWeight, {x, weight, grad_output});
  return weight;
}

Tensor gated_proj(DispatchKeySet keys, const Tensor& x, const Tensor& w1, const Tensor& w2,
                  std::string_view activation, const Bias& b1, const Bias& b2) {
  const auto& op = NAIAD_OP(gated_proj);
  if (is_placeholder(b1)) return op.call(x, w1, w2, activation, {}, b2);
  if (is_placeholder(b2)) return op.call(x, w1, w2, activation, b1, {});
  if (needs_node("triton::gated_proj", x, w1, w2, bias_or_undefined(b1), bias_or_undefined(b2))) {
    return std::get<0>(_gated_proj_saving(keys, x, w1, w2, activation, b1, b2));
  }
  return below_autograd(op, keys, x, w1, w2, activation, b1, b2);
}

std::tuple<Tensor, Tensor, Tensor> _gated_proj_saving(DispatchKeySet keys, const Tensor& x,
                                                      const Tensor& w1, const Tensor& w2,
                                                      std::string_view activation, const Bias& b1,
                                                      const Bias& b2) {
  using enum GatedFormula::Edge;
  const Tensor &gate_bias = bias_or_undefined(b1), &up_bias = bias_or_undefined(b2);
  const bool recorded = needs_node("triton::gated_proj", x, w1, w2, gate_bias, up_bias);
  auto results = below_autograd(NAIAD_OP(_gated_proj_saving), keys, x, w1, w2, activation, b1, b2);
  if (!recorded) return results;

  const auto& [output, gate, up] = results;
  const auto node = make_node(GatedFormula{std::string(activation)}, x, w1, w2, gate_bias, up_bias);
  for (const Tensor* result : {&output, &gate, &up}) set_history(*result, node);
  const auto wants = [&](auto... edges) { return (node->should_compute_output(edges) || ...); };
  if (wants(kW1, kW2)) node->save_input(kX, x);
  if (wants(kX)) {
    node->save_input(kW1, w1);
    node->save_input(kW2, w2);
  }
  node->save_output(GatedFormula::kGate, gate);
  if (wants(kX, kW1, kB1)) node->save_output(GatedFormula::kUp, up);
  return results;
}

kernels::EpilogueGrads _epilogue_grad(DispatchKeySet keys, const Tensor& grad_output,
                                      const std::optional<Tensor>& value,
                                      const std::optional<Tensor>& up, std::string_view activation,
                                      int64_t channel_dim, kernels::Wanted wanted) {
  const Tensor &given_value = value ? *value : kNone, &given_up = up ? *up : kNone;
  if (needs_node("triton::_epilogue_grad", grad_output, given_value, given_up)) {
    return pointwise::differentiable_epilogue_grad(grad_output, given_value, given_up, activation,
                                                   channel_dim, wanted);
  }
  return below_autograd(NAIAD_OP(_epilogue_grad), keys, grad_output, value, up, activation,
                        channel_dim, wanted);
}

}  // namespace naiad::autograd
