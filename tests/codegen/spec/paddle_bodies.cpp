// Defines a few rules, runs their makers, and prints each gradient on a line.
// The test includes every generated header before this file.
#include <ATen/ops/arange.h>

#include <iostream>

using namespace gradsmith;
using namespace gradsmith::generated::paddle_ops;

Tensor rules::tanh_grad(const Tensor& out, const Tensor& out_grad, const bool&) {
  return out_grad - out_grad * out * out;
}

std::tuple<Tensor, Tensor> rules::tanh_double_grad(const Tensor& y, const Tensor& dy,
                                                   const Tensor& ddx, const bool&, const bool&) {
  return {y * dy * ddx * -2, ddx - ddx * y * y};
}

std::optional<Tensors> rules::concat_grad(const Tensors& x, const Tensor& out_grad,
                                          const Scalar& axis, const std::vector<bool>& needs_x) {
  Tensors grads;
  int64_t start = 0;
  for (size_t i = 0; i < x.size(); start += x[i++].size(axis.toLong())) {
    const int64_t length = x[i].size(axis.toLong());
    grads.push_back(needs_x[i] ? out_grad.narrow(axis.toLong(), start, length) : Tensor());
  }
  return grads;
}

Tensor rules::tile_grad(const Tensor& x, const Tensor& out_grad, const Ints& times, const bool&) {
  return out_grad.reshape_symint({times[0], x.sym_size(0), times[1], x.sym_size(1)}).sum({0, 2});
}

std::tuple<Tensor, Tensor, Tensor> rules::layer_norm_grad(
    const Tensor& x, const Tensor& scale, const Tensor&, const Tensor& mean, const Tensor& variance,
    const Tensor& out_grad, const double& epsilon, const Int&, const bool&, const bool& needs_scale,
    const bool&) {
  const Tensor rstd = (variance + epsilon).rsqrt(), y = (x - mean) * rstd;
  const Tensor g = scale.defined() ? out_grad * scale : out_grad;
  return {(g - g.mean(-1, true) - y * (g * y).mean(-1, true)) * rstd,
          needs_scale ? out_grad * y : Tensor(), out_grad};
}

static Tensor make_sample(double phase, int64_t rows, int64_t columns) {
  return (at::arange(rows * columns, at::kDouble) + phase).sin().view({rows, columns});
}

template <typename Maker>
static void print_gradients(const Call& call) {
  for (const Tensors& grads : Maker(call).run()) {
    for (const Tensor& grad : grads) {
      if (!grad.defined()) continue;
      for (const Tensor& value : grad.flatten().unbind()) std::cout << value.item<double>() << ' ';
      std::cout << '\n';
    }
  }
}

int main() {
  std::cout.precision(17);
  const Tensor x = make_sample(0, 2, 3), g = make_sample(1, 2, 3), h = make_sample(2, 2, 3);
  const Tensor y = x.tanh();
  const Tensor one = at::arange(1, 2), scale = h[0], mean = x.mean(-1, true);
  const Tensor variance = (x - mean).square().mean(-1, true);
  const IValue none;
  print_gradients<TanhGrad>({{x}, {y}, {g}, {{true}}});
  print_gradients<TanhDoubleGrad>({{y, g}, {none}, {h}, {{true}, {true}}});
  print_gradients<ConcatGrad>(
      {{Tensors{x, g, h}, one}, {none}, {make_sample(3, 2, 9)}, {{true, false, true}}});
  print_gradients<TileGrad>({{x, at::arange(1, 3)}, {none}, {make_sample(3, 2, 6)}, {{true}}});
  const Values results{none, mean, variance}, cotangents{g, none, none};
  print_gradients<LayerNormGrad>(
      {{x, scale, none, 1e-5, 1}, results, cotangents, {{true}, {true}}});
  print_gradients<LayerNormGrad>({{x, none, none, 1e-5, 1}, results, cotangents, {{true}}});
  try {
    print_gradients<ErfGrad>({{x}, {none}, {g}, {{true}}});
  } catch (const c10::Error& error) {
    std::cerr << error.msg();
  }
}
