// The activation that the host names `ACTIVATION`.
#pragma once

#include "common/values.cuh"

// x * sigmoid(t). The fast forms err by a few units in the last place, and keep NaN.
DEVICE float times_sigmoid(float x, float t) { return __fdividef(x, 1.0f + __expf(-t)); }
DEVICE double times_sigmoid(double x, double t) { return x / (1.0 + exp(-t)); }

DEVICE float exponential(float x) { return __expf(x); }
DEVICE double exponential(double x) { return exp(x); }

DEVICE float error_function(float x) { return erff(x); }
DEVICE double error_function(double x) { return erf(x); }

DEVICE Sum activate(Sum x) {
  if constexpr (ACTIVATION == Activation::relu) {
    return x < 0 ? 0 : x;  // Unlike `fmax`, this keeps NaN.
  } else if constexpr (ACTIVATION == Activation::silu) {
    return times_sigmoid(x, x);
  } else if constexpr (ACTIVATION == Activation::gelu) {
    constexpr Sum SQRT_HALF = 0.7071067811865476;
    return Sum(0.5) * x * (1 + error_function(x * SQRT_HALF));
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    // (1 + tanh(t)) / 2 = sigmoid(2 t), with t = sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr Sum SCALE = 1.5957691216057308;
    return times_sigmoid(x, SCALE * x * (1 + Sum(0.044715) * x * x));
  } else {
    return x;
  }
}
