// The arguments of the launch of a loop kernel. loop.h implements the launch.
#pragma once

#include <ATen/ops/zeros.h>
#include <gradsmith/fusion/plan.h>

namespace gradsmith::fusion {

// How an operand of the step function relates to the steps.
enum class Role {
  kInvariant,  // An input that is equal in every step, or an output that is summed over the steps.
  kSequence,   // Each step reads or writes its own slice of a tensor.
  kState,      // An output is the value of an input in the next step.
  kHistory,    // An input that is a state of the replayed loop, before its step of the same index.
};

struct LoopInput {
  // An invariant, an initial state or a history. An undefined `tensor` means zeros.
  LoopInput(Role role, unsigned flags, Tensor tensor, int state_index = 0)
      : role(role), flags(flags), tensor(std::move(tensor)), state_index(state_index) {}

  // A sequence. `first_step` is a view of it, which each step moves by one index of `step_dim`.
  LoopInput(Role role, unsigned flags, Tensor first_step, const Tensor& sequence, const Int& step_dim)
      : LoopInput(role, flags, std::move(first_step)) {
    if (is_metadata_tensor(sequence)) return;
    check_precondition(tensor.is_alias_of(sequence));  // `reshape` may have copied the first step.
    step_stride = sequence.stride(step_dim.expect_int());
  }

  Role role;
  unsigned flags;
  Tensor tensor;
  int state_index;  // For a state or a history, the index of the output that computes it.
  int64_t step_stride = 0;
};

struct LoopOutput {
  Role role;
  unsigned flags;
  Ints shape;  // The shape to which the step function's values are written or summed.
  bool is_enabled;
  // A final state or a sum is viewed as `shape`. So is `result.select(step_dim, start + t)` of a sequence.
  Ints result_shape;
  Int step_dim = 0, start = 0;
  Tensor base = {};  // The elements of a sequence that no step writes. Undefined means zeros.
};

struct Loop {
  Program step;
  bool is_reversed;
  std::vector<LoopInput> inputs;
  std::vector<double> scalars;
  bool declines_on_nan = false;  // A NaN result may come from the zeros that replace an absent gradient.
};

// Returns `sequence.select(dim, start)`. Throws `KernelPreconditionError` unless `count` steps from `start` exist.
inline Tensor get_first_step(const Tensor& sequence, const Int& dim, const Int& start, const Int& count) {
  check_precondition(-sequence.dim() <= dim && dim < sequence.dim());
  check_precondition(count > 0 && start >= 0 && start + count <= sequence.size(dim.expect_int()));
  // No requested gradient reads a tensor that was not saved.
  const Tensor values =
      is_metadata_tensor(sequence) ? at::zeros({}, sequence.scalar_type()).expand(sequence.sizes()) : sequence;
  return values.select(dim.expect_int(), start.expect_int());
}

}  // namespace gradsmith::fusion
