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
DEVICE Sum combine(const Sum (&products)[PRODUCTS]) {
  return GATED ? activate(products[0]) * products[PRODUCTS - 1] : activate(products[0]);
}

// Where a backward pass wants a product kept.
DEVICE Element* saved_product(const Params& p, int product) {
  return product == 0 ? p.pre_activation : p.up;
}

// Writes one element of the result.
DEVICE void finish(const Params& p, Index offset, Index channel, Sum (&products)[PRODUCTS]) {
#pragma unroll
  for (int product = 0; product < PRODUCTS; ++product) {
    products[product] += bias_of(p, product, channel);
    if (SAVES_PRODUCTS) saved_product(p, product)[offset] = narrow<Element>(products[product]);
  }
  p.result[offset] = narrow<Element>(combine(products));
}
