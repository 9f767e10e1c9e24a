// The description of a generated op, from which backend.cpp registers dispatcher kernels.
#pragma once

#include <gradsmith/registry.h>

#include <atomic>

namespace gradsmith {

namespace eager {
class TritonLauncher;
}

// The base of every generated grad node. eager/engine_node.h runs it on PyTorch's engine.
class GradNode {
 public:
  // The inputs and outputs whose values the gradient of one input reads.
  struct Reads {
    const char* gradient;
    Names values;
  };

  const char* name;
  const Rule& rule;
  MakerFactory maker;
  // The same gradient through fused kernels, or null. It may throw `KernelPreconditionError`.
  MakerFactory fused_maker;
  std::vector<Reads> reads;

 protected:
  GradNode(const char* name, const Rule& rule, MakerFactory maker, MakerFactory fused_maker,
           std::vector<Reads> reads)
      : name(name), rule(rule), maker(maker), fused_maker(fused_maker), reads(std::move(reads)) {}
};

// Thrown by fused code that does not support its arguments. The caller falls back to the composite.
struct KernelPreconditionError {};

// The outcomes of fused code in this library, since it was loaded.
struct KernelCounters {
  std::atomic<int64_t> launches, declines, errors;
};

inline KernelCounters kernel_counters;

using Kernel = Values (*)(c10::ArrayRef<IValue>);

template <typename Result, typename... Parameters>
Values call_unboxed(Result (*function)(const Parameters&...), c10::ArrayRef<IValue> arguments) {
  const Result result = [&]<size_t... I>(std::index_sequence<I...>) {
    return function(unbox<Parameters>(arguments[I])...);
  }(std::index_sequence_for<Parameters...>());
  if constexpr (kIs<Result, std::tuple>) {
    return std::apply([](const auto&... elements) { return Values{box(elements)...}; }, result);
  } else {
    return {box(result)};
  }
}

template <auto Function>
Values boxed(c10::ArrayRef<IValue> arguments) { return call_unboxed(Function, arguments); }

struct Operator {
  const char* name;
  const char* schema;
  Kernel kernel;
  Kernel fused_kernel = nullptr;
  const GradNode* node = nullptr;
  int fusion_version = 1;  // The version of the pass that generated the fused code.
  bool draws_random_numbers = false;  // Whether `fused_kernel` does.
  mutable eager::TritonLauncher* triton_launcher = nullptr;  // Python sets it, if the Triton kernels may run.

  // Version 1 misplaces sums over broadcast dimensions, and its launches pass too few shape conditions
  // to detect that. Such an op runs its composites until its package is generated again.
  bool is_fusion_supported() const { return fusion_version >= 2; }
};

void add_operator(const Operator& op);

struct RegisteredOperator : Operator {
  explicit RegisteredOperator(const Operator& op) : Operator(op) { add_operator(*this); }
};

}  // namespace gradsmith
