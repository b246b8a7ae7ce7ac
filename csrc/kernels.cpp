// Every kernel takes the same steps: Rust checks the call, the result is allocated, Rust runs it.

#include "kernels.h"

#include <c10/core/GradMode.h>

#include <array>

#include "pointwise.h"
#include "views.h"

namespace naiad {

uint8_t* ffi::allocate(const Workspace& workspace, size_t bytes) noexcept {
  workspace.block.clear();
  workspace.failure = nullptr;
  try {
    workspace.block = workspace.allocator->allocate(bytes);
  } catch (...) {
    workspace.failure = std::current_exception();
  }
  return static_cast<uint8_t*>(workspace.block.get());
}

// Dispatching below autograd changes neither the mode nor the tensors, so this is what it saw.
ffi::Gradients ffi::wanted_gradients(const Workspace& workspace) noexcept {
  const auto wants = [&](size_t index) {
    const Tensor* tensor = workspace.differentiable[index];
    return c10::GradMode::is_enabled() && tensor && tensor->defined() && tensor->requires_grad();
  };
  return {wants(0), wants(1), wants(2), wants(3), wants(4)};
}

namespace {

using ffi::Pass;
using ffi::Work;

const Tensor kNone;

// The arguments of a convolution operator. The tensor that its pass computes is left out.
struct Conv {
  const char* op;
  Pass pass;
  bool original = false;
  const Tensor& input = kNone;
  const Tensor& weight = kNone;
  const Tensor& output = kNone;
  const Tensor& bias = kNone;
  SymIntArrayRef result_size = {};
  IntArrayRef stride;
  IntArrayRef padding;
  IntArrayRef dilation;
  int64_t groups = 1;
  std::string_view activation = "identity";
};

c10::SymDimVector result_shape(const Conv& conv) {
  const SymIntArrayRef size = conv.result_size;
  if (conv.pass != Pass::Forward) {
    if (!conv.original) return c10::SymDimVector(size);
    if (conv.pass == Pass::InputGrad) {
      return {conv.output.sym_size(0), conv.weight.sym_size(0), size[0], size[1]};
    }
    return {conv.input.sym_size(1), size[0], size[1], conv.output.sym_size(1)};
  }
  const SymIntArrayRef input = conv.input.sym_sizes(), weight = conv.weight.sym_sizes();
  const SymIntArrayRef filter = weight.slice(conv.original ? 1 : 2);
  c10::SymDimVector shape{input[0], conv.original ? weight.back() : weight.front()};
  for (size_t axis = 0; axis + 2 < input.size(); ++axis) {
    const auto on_axis = [&](IntArrayRef values) { return values[values.size() == 1 ? 0 : axis]; };
    const SymInt padded = input[axis + 2] + 2 * on_axis(conv.padding);
    const SymInt reach = (filter[axis] - 1) * on_axis(conv.dilation);
    shape.push_back((padded - reach - 1) / on_axis(conv.stride) + 1);
  }
  return shape;
}

template <typename... Tensors>
bool any_symbolic(const Tensors&... tensors) {
  return ((tensors.defined() && tensors.is_meta() && is_symbolic(tensors.sym_sizes())) || ...);
}

ffi::TensorView view_with_format(const Tensor& tensor) {
  ffi::TensorView view = view_of(tensor);
  view.channels_last =
      tensor.defined() && tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
  return view;
}

template <typename Arguments>
ffi::TensorView& result_of(Arguments& arguments) {
  if (arguments.pass == Pass::Forward) return arguments.output;
  return arguments.pass == Pass::InputGrad ? arguments.input : arguments.weight;
}

Tensor run(const Conv& conv) {
  const Tensor& first = conv.pass == Pass::InputGrad ? conv.output : conv.input;
  ffi::ConvCall arguments{
      .pass = conv.pass,
      .original = conv.original,
      .symbolic = any_symbolic(conv.input, conv.weight, conv.output, conv.bias) ||
                  (first.is_meta() && is_symbolic(conv.result_size)),
      .input = view_with_format(conv.input),
      .weight = view_with_format(conv.weight),
      .output = view_with_format(conv.output),
      .bias = view_of(conv.bias),
      .result_size = slice(conv.result_size),
      .stride = slice(conv.stride),
      .padding = slice(conv.padding),
      .dilation = slice(conv.dilation),
      .groups = conv.groups,
      .activation = slice(conv.activation),
  };
  const ffi::Verdict verdict = in_rust(conv.op, [&] { return ffi::check_conv(arguments); });

  Call call(conv.op, first);
  Tensor result = call.allocate(result_shape(conv), verdict.channels_last);
  if (verdict.work == Work::Kernel) {
    call.stage(arguments.input, conv.input);
    call.stage(arguments.weight, conv.weight);
    call.stage(arguments.output, conv.output);
    call.stage_dense(arguments.bias, conv.bias);
    result_of(arguments) = view_of(result);
    if (conv.pass == Pass::Forward) call.may_differentiate({&conv.input, &conv.weight, &conv.bias});
    call.run(ffi::run_conv, arguments, at::Float32Op::CONV);
  } else if (verdict.work == Work::EmptySum) {
    pointwise::fill_empty_sum(result, /*channel_dim=*/1, conv.bias, conv.activation);
  }
  return result;
}

// The arguments of a product, as those of a convolution.
struct Matmul {
  const char* op;
  Pass pass = Pass::Forward;
  bool gated = false;
  bool saving = false;
  const Tensor& input = kNone;
  const Tensor& weight = kNone;
  const Tensor& output = kNone;
  const Tensor& bias = kNone;
  const Tensor& up_weight = kNone;
  const Tensor& up_bias = kNone;
  std::string_view activation = "identity";
};

struct Products {
  Tensor result;
  Tensor pre_activation;
  Tensor up;
};

c10::SymDimVector result_shape(const Matmul& matmul) {
  if (matmul.pass == Pass::WeightGrad) {
    return {matmul.output.sym_size(-1), matmul.input.sym_size(-1)};
  }
  const bool forward = matmul.pass == Pass::Forward;
  c10::SymDimVector shape((forward ? matmul.input : matmul.output).sym_sizes());
  shape.back() = matmul.weight.sym_size(forward ? 0 : 1);
  return shape;
}

void fill_empty_sums(const Matmul& matmul, const Products& products) {
  if (matmul.gated) {
    pointwise::fill_empty_gate(products.result, matmul.bias, matmul.up_bias, matmul.activation);
  } else {
    pointwise::fill_empty_sum(products.result, -1, matmul.bias, matmul.activation);
  }
  if (matmul.saving) pointwise::fill_empty_sum(products.pre_activation, -1, matmul.bias);
  if (products.up.defined()) pointwise::fill_empty_sum(products.up, -1, matmul.up_bias);
}

Products run(const Matmul& matmul) {
  ffi::MatmulCall arguments{
      .pass = matmul.pass,
      .gated = matmul.gated,
      .symbolic = any_symbolic(matmul.input, matmul.weight, matmul.output, matmul.bias,
                               matmul.up_weight, matmul.up_bias),
      .input = view_of(matmul.input),
      .weight = view_of(matmul.weight),
      .output = view_of(matmul.output),
      .bias = view_of(matmul.bias),
      .up_weight = view_of(matmul.up_weight),
      .up_bias = view_of(matmul.up_bias),
      .pre_activation = {},
      .up = {},
      .activation = slice(matmul.activation),
  };
  const ffi::Verdict verdict = in_rust(matmul.op, [&] { return ffi::check_matmul(arguments); });

  Call call(matmul.op, matmul.pass == Pass::Forward ? matmul.input : matmul.output);
  const c10::SymDimVector shape = result_shape(matmul);
  const auto allocate_if = [&](bool wanted) {
    return wanted ? call.allocate(shape, verdict.channels_last) : Tensor();
  };
  Products products{allocate_if(true), allocate_if(matmul.saving),
                    allocate_if(matmul.saving && matmul.gated)};
  if (verdict.work == Work::Kernel) {
    call.stage(arguments.input, matmul.input, ffi::has_even_rows(arguments.input));
    call.stage(arguments.output, matmul.output, ffi::has_even_rows(arguments.output));
    call.stage(arguments.weight, matmul.weight);
    call.stage(arguments.up_weight, matmul.up_weight);
    call.stage_dense(arguments.bias, matmul.bias);
    call.stage_dense(arguments.up_bias, matmul.up_bias);
    result_of(arguments) = view_of(products.result);
    arguments.pre_activation = view_of(products.pre_activation);
    arguments.up = view_of(products.up);
    if (matmul.pass == Pass::Forward) {
      call.may_differentiate(
          {&matmul.input, &matmul.weight, &matmul.bias, &matmul.up_weight, &matmul.up_bias});
    }
    call.run(ffi::run_matmul, arguments, at::Float32Op::MATMUL);
  } else if (verdict.work == Work::EmptySum) {
    fill_empty_sums(matmul, products);
  }
  return products;
}

Products run_linear(const Tensor& x, const Tensor& weight, const Bias& bias,
                    std::string_view activation, bool saving) {
  return run(Matmul{.op = "triton::linear",
                    .saving = saving,
                    .input = x,
                    .weight = weight,
                    .bias = bias_or_undefined(bias),
                    .activation = activation});
}

Products run_gated(const Tensor& x, const Tensor& w1, const Tensor& w2, std::string_view activation,
                   const Bias& b1, const Bias& b2, bool saving) {
  return run(Matmul{.op = "triton::gated_proj",
                    .gated = true,
                    .saving = saving,
                    .input = x,
                    .weight = w1,
                    .bias = bias_or_undefined(b1),
                    .up_weight = w2,
                    .up_bias = bias_or_undefined(b2),
                    .activation = activation});
}

constexpr std::array<int64_t, 2> kUndilated{1, 1};

}  // namespace

namespace kernels {

Tensor conv_fprop(const Tensor& data, const Tensor& weight, const Bias& bias, int64_t stride_h,
                  int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  return run(Conv{.op = "triton::conv_fprop",
                  .pass = Pass::Forward,
                  .original = true,
                  .input = data,
                  .weight = weight,
                  .bias = bias_or_undefined(bias),
                  .stride = {stride_h, stride_w},
                  .padding = {pad_h, pad_w},
                  .dilation = kUndilated});
}

Tensor conv_bprop(const Tensor& derror, const Tensor& weight, const Bias&, SymInt H, SymInt W,
                  int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  return run(Conv{.op = "triton::conv_bprop",
                  .pass = Pass::InputGrad,
                  .original = true,
                  .weight = weight,
                  .output = derror,
                  .result_size = {H, W},
                  .stride = {stride_h, stride_w},
                  .padding = {pad_h, pad_w},
                  .dilation = kUndilated});
}

Tensor conv_wgrad(const Tensor& data, const Tensor& derror, const Bias&, SymInt R, SymInt S,
                  int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  return run(Conv{.op = "triton::conv_wgrad",
                  .pass = Pass::WeightGrad,
                  .original = true,
                  .input = data,
                  .output = derror,
                  .result_size = {R, S},
                  .stride = {stride_h, stride_w},
                  .padding = {pad_h, pad_w},
                  .dilation = kUndilated});
}

Tensor conv(const Tensor& input, const Tensor& weight, const Bias& bias, IntArrayRef stride,
            IntArrayRef padding, IntArrayRef dilation, int64_t groups,
            std::string_view activation) {
  return run(Conv{.op = "triton::conv",
                  .pass = Pass::Forward,
                  .input = input,
                  .weight = weight,
                  .bias = bias_or_undefined(bias),
                  .stride = stride,
                  .padding = padding,
                  .dilation = dilation,
                  .groups = groups,
                  .activation = activation});
}

Tensor conv_input_grad(const Tensor& grad_output, const Tensor& weight, SymIntArrayRef input_size,
                       IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                       int64_t groups) {
  return run(Conv{.op = "triton::conv_input_grad",
                  .pass = Pass::InputGrad,
                  .weight = weight,
                  .output = grad_output,
                  .result_size = input_size,
                  .stride = stride,
                  .padding = padding,
                  .dilation = dilation,
                  .groups = groups});
}

Tensor conv_weight_grad(const Tensor& input, const Tensor& grad_output, SymIntArrayRef weight_size,
                        IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                        int64_t groups) {
  return run(Conv{.op = "triton::conv_weight_grad",
                  .pass = Pass::WeightGrad,
                  .input = input,
                  .output = grad_output,
                  .result_size = weight_size,
                  .stride = stride,
                  .padding = padding,
                  .dilation = dilation,
                  .groups = groups});
}

Tensor linear(const Tensor& x, const Tensor& weight, const Bias& bias,
              std::string_view activation) {
  return run_linear(x, weight, bias, activation, /*saving=*/false).result;
}

Tensor gated_proj(const Tensor& x, const Tensor& w1, const Tensor& w2, std::string_view activation,
                  const Bias& b1, const Bias& b2) {
  return run_gated(x, w1, w2, activation, b1, b2, /*saving=*/false).result;
}

std::tuple<Tensor, Tensor> _linear_saving(const Tensor& x, const Tensor& weight, const Bias& bias,
                                          std::string_view activation) {
  Products products = run_linear(x, weight, bias, activation, /*saving=*/true);
  return {std::move(products.result), std::move(products.pre_activation)};
}

std::tuple<Tensor, Tensor, Tensor> _gated_proj_saving(const Tensor& x, const Tensor& w1,
                                                      const Tensor& w2, std::string_view activation,
                                                      const Bias& b1, const Bias& b2) {
  Products products = run_gated(x, w1, w2, activation, b1, b2, /*saving=*/true);
  return {std::move(products.result), std::move(products.pre_activation), std::move(products.up)};
}

Tensor _linear_input_grad(const Tensor& grad_output, const Tensor& weight) {
  return run(Matmul{.op = "triton::_linear_input_grad",
                    .pass = Pass::InputGrad,
                    .weight = weight,
                    .output = grad_output})
      .result;
}

Tensor _linear_weight_grad(const Tensor& x, const Tensor& grad_output) {
  return run(Matmul{.op = "triton::_linear_weight_grad",
                    .pass = Pass::WeightGrad,
                    .input = x,
                    .output = grad_output})
      .result;
}

EpilogueGrads _epilogue_grad(const Tensor& grad, const std::optional<Tensor>& given_value,
                             const std::optional<Tensor>& given_up, std::string_view activation,
                             int64_t channel_dim, Wanted wanted) {
  constexpr const char* op = "triton::_epilogue_grad";
  const Tensor &value = given_value ? *given_value : kNone, &up = given_up ? *given_up : kNone;
  ffi::EpilogueGradCall arguments{
      .symbolic = any_symbolic(grad, value, up),
      .grad = view_with_format(grad),
      .value = view_with_format(value),
      .up = view_of(up),
      .activation = slice(activation),
      .channel_dim = channel_dim,
      .wanted = wanted,
      .channels_last = false,
      .results = {},
  };
  const ffi::Verdict verdict = in_rust(op, [&] { return ffi::check_epilogue_grad(arguments); });

  Call call(op, grad);
  std::array<Tensor, 4> results;
  for (size_t index = 0; index < results.size(); ++index) {
    if (!wanted[index]) continue;
    const bool is_sum = index >= 2;
    results[index] = is_sum ? call.allocate(grad.sym_sizes().slice(channel_dim, 1), false)
                            : call.allocate(grad.sym_sizes(), verdict.channels_last);
    if (verdict.work == Work::Kernel) arguments.results[index] = view_of(results[index]);
    if (verdict.work == Work::EmptySum) results[index].zero_();
  }
  if (verdict.work == Work::Kernel) {
    const at::MemoryFormat format = memory_format(grad.dim(), verdict.channels_last);
    call.stage_dense(arguments.grad, grad, format);
    call.stage_dense(arguments.value, value, format);
    call.stage_dense(arguments.up, up, format);
    arguments.channels_last = verdict.channels_last;
    call.run(ffi::run_epilogue_grad, arguments, at::Float32Op::MATMUL);
  }
  return std::tuple_cat(std::move(results));
}

void _tune(const Tensor& arena, std::string_view shape) {
  const ffi::TuneCall arguments{.arena = view_of(arena), .shape = slice(shape)};
  Call("triton::_tune", arena).run(ffi::tune, arguments, at::Float32Op::MATMUL);
}

std::string _control(std::string_view request) {
  const rust::String text = rust::String::lossy(request.data(), request.size());
  return std::string(in_rust("triton::_control", [&] { return ffi::control(text); }));
}

}  // namespace kernels
}  // namespace naiad
