// Runs a generated grad node on PyTorch's autograd engine.
#pragma once

#include <gradsmith/eager/controller.h>
#include <gradsmith/eager/triton_launcher.h>
#include <gradsmith/eager/utils.h>
#include <gradsmith/operator.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace gradsmith::eager {

// The node's edges are the flattened tensors of all arguments. `values_` holds the arguments, then the results.
class EngineNode final : public torch::autograd::Node {
 public:
  EngineNode(const Operator& op, const Values& arguments)
      : op_(op), as_composite_(Controller::prefers_composite(op.name)) {
    const Rule& rule = op.node->rule;
    for (size_t index = 0; index < arguments.size(); ++index) {
      const Tensors tensors = get_tensors(arguments[index]);
      const bool is_non_differentiable = rule.non_differentiable.contains(rule.inputs.at(index));
      tensor_counts_.push_back(tensors.size());
      for (const Tensor& tensor : tensors) {
        add_next_edge(tensor.defined() && !is_non_differentiable ? torch::autograd::impl::gradient_edge(tensor)
                                                      : torch::autograd::Edge());
      }
    }
  }

  // Saves the values that the required gradients read, and only the metadata of the others.
  void save(const Values& arguments, const Values& results) {
    const Rule& rule = op_.node->rule;
    const auto needs_input_grad = compute_needs_input_grad([this](size_t edge) { return should_compute_output(edge); });
    const auto is_read = [&](std::string_view name) {
      return std::ranges::any_of(op_.node->reads, [&](const GradNode::Reads& reads) {
        return reads.values.contains(name) && rt::any(needs_input_grad[rule.inputs.find_index(reads.gradient)]);
      });
    };
    values_.reserve(arguments.size() + results.size());
    for (const IValue& value : arguments) values_.emplace_back(value, !is_read(get_value_name(values_.size())), false);
    for (const IValue& value : results) values_.emplace_back(value, !is_read(get_value_name(values_.size())), true);
  }

  std::string name() const override { return std::string(op_.node->name) + "Backward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (TensorWrapper& value : values_) value.release();
  }

  void compiled_args(torch::autograd::CompiledNodeArgs& args) const override {
    args.collect(std::string(op_.name));
    args.collect(as_composite_);
    for (size_t index = 0; index < values_.size(); ++index) {
      const TensorWrapper& value = values_[index];
      args.collect(value.get_saved_variables(), index >= tensor_counts_.size());
      const Tensors metadata_tensors = get_tensors(value.get_constant());
      args.collect(metadata_tensors.empty() ? c10::str(value.get_constant()) : std::string());
      for (const Tensor& tensor : metadata_tensors) {
        args.collect(tensor.defined()
                         ? c10::str(tensor.sizes(), tensor.strides(), tensor.scalar_type(), tensor.device())
                         : std::string());
      }
    }
  }

  Tensors apply_with_saved(const Tensors& grads, torch::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    Values packed, constants;
    std::vector<at::TypePtr> schema;
    for (size_t index = 0; index < values_.size(); ++index) {
      TensorWrapper& value = values_[index];
      constants.push_back(value.get_constant());
      swap.before(value.get_saved_variables());
      packed.push_back(value.get_saved_variables().empty() ? IValue()
                                                           : value.recover(getptr(), op_.name, get_value_name(index)));
      schema.push_back(packed.back().isTensor() ? at::TensorType::get() : packed.back().type());
    }
    const auto function = [&op = op_, constants, needs_input_grad = get_task_needs_input_grad(),
                           as_composite = as_composite_](const Tensors& grads, const Values& saved) {
      Values values = constants;
      for (size_t index = 0; index < values.size(); ++index) {
        if (!saved[index].isNone()) values[index] = saved[index];
      }
      return run_backward(op, std::move(values), grads, needs_input_grad, as_composite);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const auto function_name = python->bind_function(swap.get_py_compiler(), name(), function, schema, true, true);
    const auto metadata = compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
        compiled::get_input_metadata(next_edges()));
    Tensors results =
        python->call_function(swap.get_py_compiler(), "apply_functional", function_name, grads, packed, metadata);
    for (TensorWrapper& value : values_) swap.after(value.get_saved_variables());
    return results;
  }

 private:
  using NeedsInputGrad = std::vector<std::vector<bool>>;

  Tensors apply(Tensors&& grads) override {
    Values values;
    values.reserve(values_.size());
    {
      const std::lock_guard lock(mutex_);
      for (const TensorWrapper& value : values_) {
        values.push_back(value.recover(getptr(), op_.name, get_value_name(values.size())));
      }
    }
    const bool as_composite = as_composite_ || Controller::prefers_composite(op_.name);
    return run_backward(op_, std::move(values), grads, get_task_needs_input_grad(), as_composite);
  }

  static Tensors run_backward(const Operator& op, Values values, const Tensors& grads,
                              const NeedsInputGrad& needs_input_grad, bool as_composite) {
    const auto first_result = values.begin() + std::ssize(needs_input_grad);
    Call call{{values.begin(), first_result}, {first_result, values.end()}, {}, needs_input_grad};
    auto next = grads.begin();
    for (const IValue& result : call.results) {
      const auto start = std::exchange(next, next + (result.isList() ? result.toListRef().size() : 1));
      const bool has_grad = std::any_of(start, next, std::mem_fn(&Tensor::defined));
      call.result_grads.push_back(!has_grad ? IValue() : result.isList() ? box(Tensors(start, next)) : box(*start));
    }
    values.insert(values.end(), call.result_grads.begin(), call.result_grads.end());

    const NoAutocastGuard no_autocast_guard;
    std::vector<Tensors> input_grads;
    // Not every backward kernel can be differentiated.
    as_composite = as_composite || may_be_differentiated(values);
    if (!as_composite && op.triton_launcher && op.triton_launcher->accepts(values)) {
      const auto needs = rt::map([](const std::vector<bool>& flags) { return rt::any(flags); }, needs_input_grad);
      for (Tensor& grad : op.triton_launcher->run(values, needs)) input_grads.push_back({std::move(grad)});
    } else if (!as_composite && op.node->fused_maker && are_plain_tensors(values, at::kCPU)) {
      input_grads = try_fused_kernel(op, [&] { return op.node->fused_maker(call)->run(); });
    }
    if (input_grads.empty()) input_grads = op.node->maker(std::move(call))->run(as_composite);
    limit_order(op.node->rule, values, input_grads);

    Tensors flat_grads;
    for (size_t index = 0; index < input_grads.size(); ++index) {
      input_grads[index].resize(needs_input_grad[index].size());
      std::ranges::move(input_grads[index], std::back_inserter(flat_grads));
    }
    return flat_grads;
  }

  template <typename Predicate>
  NeedsInputGrad compute_needs_input_grad(const Predicate& needs_grad) const {
    NeedsInputGrad flags(tensor_counts_.size());
    for (size_t index = 0, edge = 0; index < tensor_counts_.size(); ++index) {
      for (size_t i = 0; i < tensor_counts_[index]; ++i) flags[index].push_back(needs_grad(edge++));
    }
    return flags;
  }

  NeedsInputGrad get_task_needs_input_grad() const {
    return compute_needs_input_grad([this](size_t edge) { return task_should_compute_output(edge); });
  }

  std::string_view get_value_name(size_t index) const {
    const Rule& rule = op_.node->rule;
    return index < tensor_counts_.size() ? rule.inputs.at(index) : rule.outputs.at(index - tensor_counts_.size());
  }

  const Operator& op_;
  bool as_composite_;
  c10::SmallVector<size_t, 8> tensor_counts_;  // The number of tensors in each argument.
  std::vector<TensorWrapper> values_;
};

}  // namespace gradsmith::eager
