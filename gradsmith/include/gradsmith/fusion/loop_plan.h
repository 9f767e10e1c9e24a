// Validates the launch of a loop kernel, allocates its results, and describes its tensors as rows and steps.
#pragma once

#include <ATen/TensorUtils.h>
#include <gradsmith/fusion/loop_launch.h>

namespace gradsmith::fusion::looping {

// An operand of a step function. `Operand::tensor` is its first step.
struct StepOperand : Operand {
  Role role = Role::kInvariant;
  int state_index = 0;
  int64_t step_stride = 0;
  // An output that is summed has totals in double, with the dimensions (rows..., steps, columns).
  bool is_summed = false;
  Sizes total_sizes = {}, total_row_strides = {};
};

class LoopPlan {
 public:
  LoopPlan(int64_t count, c10::ArrayRef<Loop> loops, c10::ArrayRef<LoopOutput> loop_outputs,
           const Preconditions& preconditions)
      : count(count), loops(loops), inputs(loops.size()), results(loop_outputs.size()) {
    check_precondition(count > 0);
    for (size_t index = 0; index < loops.size(); ++index) {
      if (loops[index].step.layout == Layout::kRows) layout = Layout::kRows;
      for (const LoopInput& input : loops[index].inputs)
        inputs[index].push_back({{input.tensor, input.flags}, input.role, input.state_index, input.step_stride});
    }
    dtype = describe_rows({}).dtype;
    for (size_t index = 0; index < loops.size(); ++index) {
      for (StepOperand& input : inputs[index]) pack_if_reused(input);
    }
    for (size_t index = 0; index < loop_outputs.size(); ++index) add_output(loop_outputs[index], results[index]);
    const Plan plan = describe_rows(preconditions);
    leading_sizes = plan.leading_sizes, width = plan.width;
    bool has_broadcast_output = false;
    for (StepOperand& output : outputs) {
      check_precondition(!output.is_broadcast || (output.flags & kGradient));
      has_broadcast_output |= output.is_broadcast;
      output.is_summed = output.tensor.defined() && (output.is_broadcast || output.role == Role::kInvariant);
      if (output.is_summed) describe_totals(output);
    }
    // A sum across rows would count a broadcast gradient more than once.
    for (const StepOperand& input : inputs[0])
      check_precondition(!(has_broadcast_output && input.is_broadcast && (input.flags & kGradient)));
  }

  int64_t count;
  c10::ArrayRef<Loop> loops;
  Layout layout = Layout::kElementwise;
  at::ScalarType dtype;
  Sizes leading_sizes;
  int64_t width;
  std::vector<std::vector<StepOperand>> inputs;  // Of each loop.
  std::vector<StepOperand> outputs;              // Of the first loop.
  Tensors results;

 private:
  // Sets the strides of every operand, as if one step were a launch that reads them all.
  Plan describe_rows(const Preconditions& preconditions) {
    std::vector<StepOperand*> operands;
    for (std::vector<StepOperand>& loop_inputs : inputs) {
      for (StepOperand& input : loop_inputs) operands.push_back(&input);
    }
    for (StepOperand& output : outputs) operands.push_back(&output);
    std::vector<Input> tensors;
    for (const StepOperand* operand : operands) tensors.push_back({operand->tensor, operand->flags});
    Plan plan(layout, tensors, {}, preconditions);
    for (size_t index = 0; index < operands.size(); ++index) {
      static_cast<Operand&>(*operands[index]) = plan.inputs[index];
      operands[index]->flags = tensors[index].flags;
    }
    return plan;
  }

  // Copies a strided sequence that several rows read, so that they need not gather it.
  void pack_if_reused(StepOperand& input) const {
    if (input.role != Role::kSequence || !input.is_broadcast || input.column_stride <= 1) return;
    Sizes sizes(input.tensor.sizes()), strides(input.tensor.strides());
    sizes.insert(sizes.end() - 1, count);
    strides.insert(strides.end() - 1, input.step_stride);
    const Tensor packed = input.tensor.as_strided(sizes, strides).contiguous();
    input.tensor = packed.select(-2, 0), input.step_stride = packed.stride(-2);
  }

  void add_output(const LoopOutput& output, Tensor& result) {
    StepOperand& operand = outputs.emplace_back(StepOperand{{Tensor(), output.flags}, output.role});
    if (!output.is_enabled) return;
    Tensor step = result = allocate_output(C10_AS_INTARRAYREF_SLOW(output.result_shape), dtype);
    if (output.role == Role::kSequence) {
      step = get_first_step(result, output.step_dim, output.start, count);
      operand.step_stride = result.stride(output.step_dim.expect_int());
      const Tensor& base = output.base;
      check_precondition(!base.defined() || (base.is_cpu() && base.scalar_type() == dtype));
      if (result.size(output.step_dim.expect_int()) > count) base.defined() ? result.copy_(base) : result.zero_();
    }
    const auto shape = C10_AS_INTARRAYREF_SLOW(output.shape);
    check_precondition(c10::multiply_integers(shape) == step.numel() &&
                       at::detail::computeStride(step.sizes(), step.strides(), shape));
    operand.tensor = step.view(shape);
  }

  void describe_totals(StepOperand& output) const {
    Sizes& sizes = output.total_sizes;
    sizes = {output.role == Role::kSequence ? count : 1, output.column_stride == 0 ? 1 : output.width};
    for (size_t dim = leading_sizes.size(); dim-- > 0;) {
      const bool has_dim = output.row_strides[dim] != 0;
      output.total_row_strides.insert(output.total_row_strides.begin(), has_dim ? c10::multiply_integers(sizes) : 0);
      sizes.insert(sizes.begin(), has_dim ? leading_sizes[dim] : 1);
    }
  }
};

}  // namespace gradsmith::fusion::looping
