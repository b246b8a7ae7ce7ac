// The node that every operator leaves in the autograd graph. Unlike a torch::autograd::Function, it
// works under torch.func.grad and costs no more than PyTorch's own nodes.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <array>
#include <bitset>

#include "kernels.h"

namespace naiad::autograd {

using torch::autograd::variable_list;

// For each of a node's edges, whether its gradient is wanted.
using Needs = std::bitset<8>;

// A Formula has a `name()`, an array of tensors `Saved`, and
//   variable_list gradients(variable_list grads, Saved saved, Needs needs) const.
template <typename Formula>
class Backward final : public torch::autograd::Node {
 public:
  Backward(Formula formula, torch::autograd::edge_list edges)
      : Node(std::move(edges)), formula_(std::move(formula)) {}

  void save_input(size_t slot, const Tensor& tensor) { saved_[slot] = {tensor, false}; }
  // The tensor must already have this node as its history.
  void save_output(size_t slot, const Tensor& tensor) { saved_[slot] = {tensor, true}; }

  std::string name() const override { return formula_.name(); }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    // The forward pass has chosen the types, wherever `backward` is called from.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return formula_.gradients(std::move(grads), unpack(), needs());
  }

  typename Formula::Saved unpack() {
    typename Formula::Saved tensors;
    const auto self = getptr();
    for (size_t slot = 0; slot < saved_.size(); ++slot) tensors[slot] = saved_[slot].unpack(self);
    return tensors;
  }

  Needs needs() const {
    Needs needs;
    for (size_t edge = 0; edge < num_outputs(); ++edge) {
      needs[edge] = task_should_compute_output(edge);
    }
    return needs;
  }

  Formula formula_;
  std::array<torch::autograd::SavedVariable, std::tuple_size_v<typename Formula::Saved>> saved_;
};

// A node with one edge for each of `inputs`, undefined ones included.
template <typename Formula, typename... Tensors>
auto make_node(Formula formula, const Tensors&... inputs) {
  torch::autograd::edge_list edges;
  edges.reserve(sizeof...(inputs));
  (edges.push_back(inputs.defined() ? torch::autograd::impl::gradient_edge(inputs)
                                    : torch::autograd::Edge()),
   ...);
  // Later releases of torch count a node's references inside it, and have no `deleteNode`.
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Backward<Formula>>) {
    return c10::make_intrusive<Backward<Formula>>(std::move(formula), std::move(edges));
  } else {
    return std::shared_ptr<Backward<Formula>>(
        new Backward<Formula>(std::move(formula), std::move(edges)),
        [](auto* node) { deleteNode(node); });
  }
}

// Whether a call must be recorded. Refuses tangents, which would otherwise be dropped silently.
template <typename... Tensors>
bool needs_node(const char* op, const Tensors&... inputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(!((inputs.defined() && inputs._fw_grad(0).defined()) || ...), op,
                              ": forward-mode differentiation is not supported");
  return torch::autograd::compute_requires_grad(inputs...);
}

}  // namespace naiad::autograd
