// The dispatcher kernels of a new op. Mirrors eager/operator.py.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <gradsmith/eager/engine_node.h>

namespace gradsmith::eager {

inline c10::ArrayRef<IValue> get_arguments(const c10::Stack& stack, const c10::OperatorHandle& handle) {
  return torch::jit::last(stack, handle.schema().arguments().size());
}

inline Tensor get_cpu_rng_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline void set_cpu_rng_state(const Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

// Runs on any device. As the schema declares, its results are contiguous and alias no other tensor.
class ForwardKernel final : public c10::OperatorKernel {
 public:
  explicit ForwardKernel(const Operator& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, c10::Stack* stack) const {
    const auto arguments = get_arguments(*stack, handle);
    const NoAutocastGuard no_autocast_guard;
    Values results;
    const bool may_fuse = !Controller::prefers_composite(op_.name);
    if (may_fuse && op_.triton_launcher && op_.triton_launcher->accepts(arguments)) {
      for (Tensor& result : op_.triton_launcher->run(arguments)) results.emplace_back(std::move(result));
    } else if (may_fuse && op_.fused_kernel && are_plain_tensors(arguments, at::kCPU)) {
      // If the fused kernel declines, the composite must draw the same numbers again.
      const Tensor rng_state = op_.draws_random_numbers ? get_cpu_rng_state() : Tensor();
      results = try_fused_kernel(op_, [&] { return op_.fused_kernel(arguments); });
      if (results.empty() && rng_state.defined()) set_cpu_rng_state(rng_state);
    }
    if (results.empty()) results = op_.kernel(arguments);
    const size_t first_argument = stack->size() - arguments.size(), argument_count = arguments.size();
    for (const IValue& result : results) {
      const auto make_unaliased = [&](const Tensor& tensor) {
        const bool is_aliased = has_matching_tensor(c10::ArrayRef(*stack).slice(first_argument),
                                          [&](const Tensor& other) { return tensor.is_alias_of(other); });
        return is_aliased || !tensor.is_contiguous() || tensor.storage_offset() != 0
                   ? tensor.clone(at::MemoryFormat::Contiguous) : tensor;
      };
      if (result.isTensor()) {
        stack->push_back(make_unaliased(result.toTensor()));
        continue;
      }
      c10::List<Tensor> tensors;
      stack->push_back(tensors);
      for (const Tensor& tensor : get_tensors(result)) tensors.push_back(make_unaliased(tensor));
    }
    stack->erase(stack->begin() + first_argument, stack->begin() + first_argument + argument_count);
  }

 private:
  const Operator& op_;
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(const Operator& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (C10_UNLIKELY(keys.has(c10::DispatchKey::Python)) && try_run_on_shards(handle, *stack)) return;
    const bool requires_grad = any_requires_grad(get_arguments(*stack, handle));
    const bool is_dual = has_matching_tensor(get_arguments(*stack, handle), has_tangent);
    const Values arguments = requires_grad || is_dual ? get_arguments(*stack, handle).vec() : Values();
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (!requires_grad && !is_dual) return;
    const Values results = torch::jit::last(*stack, handle.schema().returns().size()).vec();
    const auto node = requires_grad ? make_node<EngineNode>(op_, arguments) : nullptr;
    if (node) set_history(op_.node->rule, results, node);
    if (is_dual) set_tangents(arguments, results);
    // Saving comes last, so that a saved output includes its `grad_fn` and its tangent.
    if (node) node->save(arguments, results);
  }

 private:
  // Lets eager/sharding.py run the op if its arguments are DTensors, which only Python can recognize.
  bool try_run_on_shards(const c10::OperatorHandle& handle, c10::Stack& stack) const {
    const auto entry_point = c10::Dispatcher::singleton().findSchema({"gradsmith_eager::run_on_shards", ""});
    if (!entry_point) return false;
    c10::impl::GenericList arguments(c10::AnyType::get());
    for (const IValue& argument : get_arguments(stack, handle)) arguments.push_back(argument);
    c10::Stack call{std::string(op_.name), arguments};
    entry_point->callBoxedForDispatchKey(c10::DispatchKey::CPU, call);
    const auto results = call.back().toListRef();
    if (results.empty()) return false;
    torch::jit::drop(stack, arguments.size());
    for (size_t index = 0; index < results.size(); ++index) {
      const bool is_list = handle.schema().returns()[index].type()->kind() == c10::TypeKind::ListType;
      stack.push_back(is_list ? results[index] : results[index].toListRef()[0]);
    }
    return true;
  }

  void set_tangents(const Values& arguments, const Values& results) const {
    Call call{{}, results, Values(results.size()), {}};
    Values tangents;
    for (const IValue& argument : arguments) {
      const Tensors duals = get_tensors(argument);
      const auto map_duals = [&](const auto& transform) {
        const Tensors transformed = rt::map(transform, duals);
        return argument.isTensor() ? box(transformed[0]) : box(transformed);
      };
      call.needs.push_back(rt::map(has_tangent, duals));
      const bool is_dual = rt::any(call.needs.back());
      call.arguments.push_back(
          is_dual ? map_duals([](const Tensor& t) { return has_tangent(t) ? t._fw_primal(0) : t; }) : argument);
      tangents.push_back(
          is_dual ? map_duals([](const Tensor& t) { return has_tangent(t) ? t._fw_grad(0) : Tensor(); }) : IValue());
    }
    const NoAutocastGuard no_autocast_guard;
    const Values sources = rt::concat(call.arguments, tangents);
    auto output_tangents = op_.node->maker(std::move(call))->run_forward_mode(tangents);
    limit_order(op_.node->rule, sources, output_tangents);
    for (size_t index = 0; index < output_tangents.size(); ++index) {
      const Tensors outputs = get_tensors(results[index]);
      for (size_t i = 0; i < output_tangents[index].size(); ++i) {
        if (output_tangents[index][i].defined() && is_differentiable_output(op_.node->rule, index, outputs[i])) {
          // Cloned, so that an in-place update of the output does not modify an input's tangent.
          outputs[i]._set_fw_grad(output_tangents[index][i].clone(), 0, false);
        }
      }
    }
  }

  const Operator& op_;
};

}  // namespace gradsmith::eager
