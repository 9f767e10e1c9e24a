// Trains through AOTInductor, with no Python. The package holds the parameters and the
// optimizer's state, and each run updates them.
#include <ATen/ops/arange.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: train STEP.pt2\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader step(argv[1]);
  const at::Tensor tokens = at::arange(4 * 9).view({4, 9});
  for (int index = 0; index < 20; ++index) {
    std::cout << step.run({tokens})[0].item<float>() << "\n";
  }
}
