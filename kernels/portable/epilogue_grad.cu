// grad, value, up [rows, channels, pixels] -> the gradients of value and of up, in the same form,
// and their sums over each channel: [channels] when there is one part, else [parts, 2, channels].
//
// A block is SLICES rows of LANES threads. It takes a tile of channels and one part of their terms.
// A thread moves VECTOR adjacent elements: pixels of one channel if PLANAR, otherwise channels.
#include "common/activation.cuh"
#include "ptx/grid.cuh"
#include "ptx/memory.cuh"

constexpr int LANES = THREADS / SLICES;
constexpr int OWNED_CHANNELS = PLANAR ? 1 : VECTOR;

using Elements = Vector<Element, VECTOR>;
using Sums = Vector<Sum, OWNED_CHANNELS>;

// The gradient before the activation at `x`, from the one after it.
DEVICE Sum through_activation(Sum grad, Sum x) {
  if constexpr (ACTIVATION == Activation::relu) {
    return x <= 0 ? 0 : grad;
  } else if constexpr (ACTIVATION == Activation::silu) {
    const Sum sigmoid = times_sigmoid(Sum(1), x);
    return grad * (sigmoid + sigmoid * (1 - sigmoid) * x);
  } else if constexpr (ACTIVATION == Activation::gelu) {
    constexpr Sum SQRT_HALF = 0.7071067811865476, PEAK_DENSITY = 0.3989422804014327;
    const Sum density = PEAK_DENSITY * exponential(Sum(-0.5) * x * x);
    return grad * (Sum(0.5) * (1 + error_function(x * SQRT_HALF)) + x * density);
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    constexpr Sum SCALE = 1.5957691216057308, CUBIC = 0.044715;
    const Sum sigmoid = times_sigmoid(Sum(1), SCALE * x * (1 + CUBIC * x * x));
    return grad * (sigmoid + sigmoid * (1 - sigmoid) * x * SCALE * (1 + 3 * CUBIC * x * x));
  } else {
    return grad;
  }
}

// Takes the VECTOR elements at `offset`.
DEVICE void differentiate(const Params& p, Index offset, Sums& value_sums, Sums& up_sums) {
  const Elements grads = load<Elements>(p.grad + offset);
  Elements values = {}, ups = {};
  if constexpr (READS_VALUE) values = load<Elements>(p.value + offset);
  if constexpr (READS_UP) ups = load<Elements>(p.up + offset);

  Sum value_grads[VECTOR], up_grads[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const Sum grad = widen(grads.at[i]), value = widen(values.at[i]);
    value_grads[i] = through_activation(READS_UP ? grad * widen(ups.at[i]) : grad, value);
    up_grads[i] = grad * activate(value);
    if constexpr (SUMS_VALUE_GRAD) value_sums.at[i % OWNED_CHANNELS] += value_grads[i];
    if constexpr (SUMS_UP_GRAD) up_sums.at[i % OWNED_CHANNELS] += up_grads[i];
  }
  if constexpr (WRITES_VALUE_GRAD) store(p.value_grad + offset, narrow<Element>(value_grads));
  if constexpr (WRITES_UP_GRAD) store(p.up_grad + offset, narrow<Element>(up_grads));
}

// Adds the sums of the block's rows as a tree, and writes them. Every thread calls it.
DEVICE void write_sums(const Params& p, int product, Index part, Index channel, Sums sums) {
  Sums* slices = reinterpret_cast<Sums*>(shared_memory()) + product * THREADS;
#pragma unroll
  for (int half = THREADS / 2; half >= LANES; half /= 2) {
    // Each round has places of its own, so one barrier is enough.
    if (threadIdx.x >= half && threadIdx.x < 2 * half) slices[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < half) {
      const Sums other = slices[threadIdx.x + half];
#pragma unroll
      for (int i = 0; i < OWNED_CHANNELS; ++i) sums.at[i] += other.at[i];
    }
  }
  if (threadIdx.x >= LANES || channel >= p.channels) return;
#pragma unroll
  for (int i = 0; i < OWNED_CHANNELS; ++i) {
    if constexpr (SPLIT) {
      p.partials[(2 * part + product) * p.channels + channel + i] = sums.at[i];
    } else {
      (product == 0 ? p.bias_grad : p.up_bias_grad)[channel + i] = narrow<Element>(sums.at[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Params p) {
  await_prior_grid();
  release_next_grid();

  Index part = blockIdx.x;
  const Index tile = take_digit(part, p.tiles);
  const Index channel = (tile * LANES + Index(threadIdx.x % LANES)) * OWNED_CHANNELS;
  const Index first = part * p.part_terms;
  const Index end = channel < p.channels ? smaller(first + p.part_terms, p.terms) : 0;

  Sums value_sums = {}, up_sums = {};
#pragma unroll 4
  for (Index term = first + Index(threadIdx.x / LANES); term < end; term += SLICES) {
    Index row = term;
    const Index pixel = PLANAR ? take_digit(row, p.plane_vectors) * VECTOR : 0;
    const Index plane = row * p.channels + channel;
    differentiate(p, PLANAR ? plane * p.pixels + pixel : plane, value_sums, up_sums);
  }
  if constexpr (SUMS_VALUE_GRAD) write_sums(p, 0, part, channel, value_sums);
  if constexpr (SUMS_UP_GRAD) write_sums(p, 1, part, channel, up_sums);
}
