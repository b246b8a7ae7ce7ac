// The derivatives. They are made of registered operators, so they can be traced and differentiated.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "node.h"
#include "pointwise.h"

namespace naiad::autograd {

template <auto& kernel>
const auto& find_operator(const char* name) {
  using Signature = std::remove_reference_t<decltype(kernel)>;
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  return handle;
}

// The dispatcher's handle of one of our operators.
#define NAIAD_OP(name) find_operator<kernels::name>("triton::" #name)

// A bilinear operator relates three tensors. Each of its passes computes one from the other two,
// and is differentiated by the other two passes, with the gradient in the place of its result.
enum Role : size_t { kInput, kWeight, kOutput, kBias, kActivated };
constexpr std::array kFactors{kInput, kWeight, kOutput};

// By role. kActivated is what the activation's derivative is taken at.
using Tensors = std::array<Tensor, 5>;

inline std::optional<Tensor> optional(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// The gradient of a `sum` has strides of 0, which no fast kernel reads. A copy costs less.
inline Tensor unbroadcast(const Tensor& grad, at::MemoryFormat format) {
  for (const SymInt& stride : grad.sym_strides()) {
    if (stride.maybe_as_int() == 0) return grad.contiguous(format);
  }
  return grad;
}

// The backward pass through `act(value) * up`, or `act(value)`.
struct Epilogue {
  std::string_view activation;
  bool gated;
  // From the end if negative.
  int64_t channel_dim;

  // `grads` are those of the result, the value and `up`. The last two come only in derivatives of
  // higher order. The results are in the order of `wanted`.
  std::array<Tensor, 4> gradients(const variable_list& grads, const Tensor& value, const Tensor& up,
                                  kernels::Wanted wanted) const {
    const auto channels_of = [&](const Tensor& grad) {
      return c10::maybe_wrap_dim(channel_dim, grad.dim());
    };
    std::array<Tensor, 4> results;
    if (const Tensor& grad = grads[0]; grad.defined()) {
      const bool passes_through = !gated && activation == "identity";
      const kernels::Wanted computed{wanted[0] && !passes_through, wanted[1], wanted[2], wanted[3]};
      if (computed != kernels::Wanted{}) {
        std::tie(results[0], results[1], results[2], results[3]) =
            NAIAD_OP(_epilogue_grad)
                .call(grad, optional(value), optional(up), activation, channels_of(grad), computed);
      }
      if (wanted[0] && passes_through) results[0] = grad;
    }
    for (size_t product = 0; product + 1 < grads.size(); ++product) {
      const Tensor& direct = grads[product + 1];
      if (!direct.defined()) continue;
      if (wanted[product]) results[product] = pointwise::accumulate(results[product], direct);
      if (wanted[2 + product]) {
        const Tensor sum = pointwise::bias_backward(direct, channels_of(direct));
        results[2 + product] = pointwise::accumulate(results[2 + product], sum);
      }
    }
    return results;
  }
};

struct Convolution {
  static constexpr const char* kName = "NaiadConvBackward";
  static constexpr int64_t kChannelDim = 1;

  // Whether the weight is [C, R, S, NF].
  bool original = false;
  c10::DimVector stride;
  c10::DimVector padding;
  c10::DimVector dilation = {};
  int64_t groups = 1;
  c10::SymDimVector input_size = {};
  c10::SymDimVector weight_size = {};

  Tensor compute(Role role, const Tensors& t, const Bias& bias = std::nullopt) const {
    if (original) return compute_original(role, t, bias);
    if (role == kOutput) {
      return NAIAD_OP(conv).call(t[kInput], t[kWeight], bias, stride, padding, dilation, groups,
                                 "identity");
    }
    if (role == kInput) {
      return NAIAD_OP(conv_input_grad)
          .call(t[kOutput], t[kWeight], input_size, stride, padding, dilation, groups);
    }
    return NAIAD_OP(conv_weight_grad)
        .call(t[kInput], t[kOutput], weight_size, stride, padding, dilation, groups);
  }

  Tensor compute_original(Role role, const Tensors& t, const Bias& bias) const {
    if (role == kOutput) {
      return NAIAD_OP(conv_fprop)
          .call(t[kInput], t[kWeight], bias, stride[0], stride[1], padding[0], padding[1]);
    }
    if (role == kInput) {
      return NAIAD_OP(conv_bprop)
          .call(t[kOutput], t[kWeight], std::nullopt, input_size[2], input_size[3], stride[0],
                stride[1], padding[0], padding[1]);
    }
    return NAIAD_OP(conv_wgrad)
        .call(t[kInput], t[kOutput], std::nullopt, weight_size[1], weight_size[2], stride[0],
              stride[1], padding[0], padding[1]);
  }
};

struct Product {
  static constexpr const char* kName = "NaiadLinearBackward";
  static constexpr int64_t kChannelDim = -1;

  Tensor compute(Role role, const Tensors& t, const Bias& bias = std::nullopt) const {
    if (role == kOutput) return NAIAD_OP(linear).call(t[kInput], t[kWeight], bias, "identity");
    if (role == kInput) return NAIAD_OP(_linear_input_grad).call(t[kOutput], t[kWeight]);
    return NAIAD_OP(_linear_weight_grad).call(t[kInput], t[kOutput]);
  }
};

// One pass of a Convolution or a Product. Its edges are the roles up to kBias. A second gradient,
// if there is one, is that of the value before the activation.
template <typename Passes>
struct PassFormula {
  using Saved = Tensors;

  Passes passes;
  Role computed;
  std::string activation;
  at::MemoryFormat format;

  const char* name() const { return Passes::kName; }

  variable_list gradients(variable_list grads, Saved tensors, Needs needs) const {
    Tensor& value = tensors[kActivated];
    if (grads[0].defined()) {
      grads[0] = unbroadcast(grads[0], format);
      if (activation != "identity" && !value.defined()) {
        value = passes.compute(kOutput, tensors, optional(tensors[kBias]));
      }
    }
    const bool needs_factor = needs[kInput] || needs[kWeight] || needs[kOutput];
    auto [grad, no_up_grad, bias_grad, no_up_bias_grad] =
        Epilogue{activation, /*gated=*/false, Passes::kChannelDim}.gradients(
            grads, value, {}, {needs_factor, false, needs[kBias], false});
    grads.clear();
    value.reset();

    variable_list results(kBias + 1);
    results[kBias] = std::move(bias_grad);
    if (!grad.defined()) return results;
    tensors[computed] = std::move(grad);
    for (const Role role : kFactors) {
      if (needs[role]) results[role] = passes.compute(role, tensors);
    }
    return results;
  }
};

// `act(gate) * up`, whose node also has `gate` and `up` as results.
struct GatedFormula {
  enum Edge : size_t { kX, kW1, kW2, kB1, kB2, kEdges };
  // The first three slots hold the tensors of the first three edges.
  enum Slot : size_t { kGate = kB1, kUp };
  using Saved = std::array<Tensor, 5>;

  std::string activation;

  const char* name() const { return "NaiadGatedProjBackward"; }

  variable_list gradients(variable_list grads, const Saved& saved, Needs needs) const {
    auto inner = Epilogue{activation, /*gated=*/true, /*channel_dim=*/-1}.gradients(
        grads, saved[kGate], saved[kUp],
        {needs[kX] || needs[kW1], needs[kX] || needs[kW2], needs[kB1], needs[kB2]});
    grads.clear();

    variable_list results(kEdges);
    for (size_t product = 0; product < 2; ++product) {
      results[kB1 + product] = std::move(inner[2 + product]);
      // Moved, so that each is freed as soon as it has been used.
      const Tensor grad = std::move(inner[product]);
      if (!grad.defined()) continue;
      const size_t weight = kW1 + product;
      if (needs[kX]) {
        results[kX] = pointwise::accumulate(results[kX],
                                            NAIAD_OP(_linear_input_grad).call(grad, saved[weight]));
      }
      if (needs[weight]) results[weight] = NAIAD_OP(_linear_weight_grad).call(saved[kX], grad);
    }
    return results;
  }
};

}  // namespace naiad::autograd
