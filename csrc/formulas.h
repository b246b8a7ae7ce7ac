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

inline Bias optional(const Tensor& bias) { return bias.defined() ? Bias(bias) : std::nullopt; }

// The gradient of a `sum` has strides of 0, which no fast kernel reads. The copy is the lesser
// cost.
inline Tensor unbroadcast(const Tensor& grad, at::MemoryFormat format) {
  for (const SymInt& stride : grad.sym_strides()) {
    if (stride.maybe_as_int() == 0) return grad.contiguous(format);
  }
  return grad;
}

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

  variable_list gradients(const variable_list& grads, Saved tensors, Needs needs) const {
    Tensor grad = grads[0].defined() ? unbroadcast(grads[0], format) : Tensor();
    if (grad.defined() && activation != "identity") {
      const Tensor value = tensors[kActivated].defined()
                               ? tensors[kActivated]
                               : passes.compute(kOutput, tensors, optional(tensors[kBias]));
      grad = pointwise::activation_backward(grad, value, activation);
    }
    if (grads.size() > 1) grad = pointwise::accumulate(grad, grads[1]);

    variable_list results(kBias + 1);
    if (!grad.defined()) return results;
    tensors[computed] = grad;
    for (const Role role : kFactors) {
      if (needs[role]) results[role] = passes.compute(role, tensors);
    }
    if (needs[kBias]) results[kBias] = pointwise::bias_backward(grad, Passes::kChannelDim);
    return results;
  }
};

// `act(gate) * up`, with the gradients of that, of `gate` and of `up`. The last two arrive only in
// derivatives of higher order.
struct GatedFormula {
  enum Edge : size_t { kX, kW1, kW2, kB1, kB2, kEdges };
  // The first three slots hold the tensors of the first three edges.
  enum Slot : size_t { kGate = kB1, kUp };
  using Saved = std::array<Tensor, 5>;

  std::string activation;

  const char* name() const { return "NaiadGatedProjBackward"; }

  variable_list gradients(const variable_list& grads, const Saved& saved, Needs needs) const {
    variable_list results(kEdges);
    // One product at a time, so that only one gradient of the inner size is alive.
    for (const bool gate : {true, false}) {
      const Edge weight = gate ? kW1 : kW2, bias = gate ? kB1 : kB2;
      if (!needs[kX] && !needs[weight] && !needs[bias]) continue;
      Tensor grad;
      if (grads[0].defined()) {
        grad = gate ? pointwise::gate_backward(grads[0], saved[kGate], saved[kUp], activation)
                    : pointwise::up_backward(grads[0], saved[kGate], activation);
      }
      grad = pointwise::accumulate(grad, grads[gate ? 1 : 2]);
      if (!grad.defined()) continue;
      if (needs[kX]) {
        results[kX] = pointwise::accumulate(results[kX],
                                            NAIAD_OP(_linear_input_grad).call(grad, saved[weight]));
      }
      if (needs[weight]) results[weight] = NAIAD_OP(_linear_weight_grad).call(saved[kX], grad);
      if (needs[bias]) results[bias] = pointwise::bias_backward(grad, -1);
    }
    return results;
  }
};

}  // namespace naiad::autograd
