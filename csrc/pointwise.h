// The arithmetic that is left to ATen: derivatives that will be differentiated again, and sums over
// nothing.
#pragma once

#include "kernels.h"

namespace naiad::pointwise {

// kernels::_epilogue_grad, made of operators that have derivatives of their own.
kernels::EpilogueGrads differentiable_epilogue_grad(const Tensor& grad, const Tensor& value,
                                                    const Tensor& up, std::string_view activation,
                                                    int64_t channel_dim, kernels::Wanted wanted);

// The sum over every dimension but the channels'.
Tensor bias_backward(const Tensor& grad, int64_t channel_dim);

// The sum of two gradients. An undefined one is zero.
Tensor accumulate(const Tensor& first, const Tensor& second);

// Writes `act(bias)` along the channels. An undefined bias is zero.
void fill_empty_sum(const Tensor& result, int64_t channel_dim, const Tensor& bias,
                    std::string_view activation = "identity");

// Writes `act(b1) * b2` along the last dimension.
void fill_empty_gate(const Tensor& result, const Tensor& b1, const Tensor& b2,
                     std::string_view activation);

}  // namespace naiad::pointwise
