// Computes the gradient of sum(tanh(x @ w)) with generated makers, without Python or autograd.
#include <ATen/ops/allclose.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones_like.h>

#include <iostream>

#include "generated/aten/cpp/elementary.h"
#include "generated/aten/cpp/matrices.h"

namespace makers = gradsmith::generated::gradsmith_aten;

int main() {
  const at::Tensor x = at::linspace(-1, 1, 6).view({2, 3});
  const at::Tensor w = at::linspace(0, 1, 12).view({3, 4});
  const at::Tensor product = x.mm(w);
  const at::Tensor out = product.tanh();

  // A maker takes the forward inputs, the outputs, the output gradients and a needs-gradient mask.
  const at::Tensor product_grad = makers::TanhGrad({{product}, {out}, {at::ones_like(out)}, {{true}}}).run()[0][0];
  const auto grads = makers::MmGrad({{x, w}, {product}, {product_grad}, {{false}, {true}}}).run();
  const at::Tensor& w_grad = grads[1][0];

  const bool matches_expected = at::allclose(w_grad, x.t().mm(1 - out * out));
  std::cout << w_grad << "\nmatches the closed form: " << (matches_expected ? "yes" : "no") << "\n";
  return matches_expected ? 0 : 1;
}
