// What happens to a finished sum: bias, activation, gate, and the one rounding.
#pragma once

#include "common/activation.cuh"

constexpr int PRODUCTS = GATED ? 2 : 1;

// The bias of `channel` in the first product (0) or the gate's second (1).
DEVICE Sum bias_of(const Params& p, int product, Index channel) {
  if (product == 0) return HAS_BIAS ? widen(p.bias[channel]) : Sum(0);
  return HAS_UP_BIAS ? widen(p.up_bias[channel]) : Sum(0);
}

// From products that have their biases to the result.
DEVICE Sum combine(Sum first, Sum last) { return GATED ? activate(first) * last : activate(first); }

// Where a backward pass wants a product kept.
DEVICE Element* saved_product(const Params& p, int product) {
  return product == 0 ? p.pre_activation : p.up;
}
