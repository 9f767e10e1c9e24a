// Helpers that record an op for autograd. Mirrors eager/utils.py.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <gradsmith/eager/tensor_wrapper.h>
#include <gradsmith/operator.h>
#include <torch/csrc/autograd/variable.h>

namespace gradsmith::eager {

template <typename Predicate>
bool has_matching_tensor(c10::ArrayRef<IValue> values, const Predicate& predicate) {
  return std::ranges::any_of(values, [&](const IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() && predicate(value.toTensor());
    return is_tensor_list(value) && has_matching_tensor(value.toListRef(), predicate);
  });
}

inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

inline bool any_requires_grad(c10::ArrayRef<IValue> values) {
  return c10::GradMode::is_enabled() &&
         has_matching_tensor(values, [](const Tensor& tensor) { return tensor.requires_grad(); });
}

// Whether a kernel for `device_type` may read the tensors' memory: no transform, mode or subclass intercepts ops.
inline bool are_plain_tensors(c10::ArrayRef<IValue> values, c10::DeviceType device_type) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({DispatchKey::CPU, DispatchKey::AutogradCPU, DispatchKey::AutocastCPU,
                                        DispatchKey::CUDA, DispatchKey::AutogradCUDA, DispatchKey::AutocastCUDA,
                                        DispatchKey::ADInplaceOrView, DispatchKey::BackendSelect});
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  return kPlain.isSupersetOf(included) && !has_matching_tensor(values, [&](const Tensor& tensor) {
    return tensor.device().type() != device_type ||
           !(is_metadata_tensor(tensor) || kPlain.isSupersetOf(tensor.key_set()));
  });
}

// Whether a computation on `values` may be differentiated, in reverse or forward mode.
inline bool may_be_differentiated(c10::ArrayRef<IValue> values) {
  return any_requires_grad(values) || has_matching_tensor(values, [](const Tensor& tensor) {
    return has_tangent(tensor) || tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
  });
}

// Whether `tensor`, an element of result `output_index`, gets a `grad_fn`.
inline bool is_differentiable_output(const Rule& rule, size_t output_index, const Tensor& tensor) {
  return (tensor.is_floating_point() || tensor.is_complex()) &&
         !rule.non_differentiable.contains(rule.outputs.at(output_index));
}

inline void set_history(const Rule& rule, const Values& results, const NodePointer& node) {
  for (size_t index = 0; index < results.size(); ++index) {
    for (const Tensor& tensor : get_tensors(results[index])) {
      if (is_differentiable_output(rule, index, tensor)) {
        torch::autograd::impl::set_gradient_edge(tensor, {node, node->add_input_metadata(tensor)});
      } else {
        node->add_input_metadata(torch::autograd::Node::undefined_input());
      }
    }
  }
}

// Makes a derivative raise when it is differentiated past the rule's `max_order`.
inline void limit_order(const Rule& rule, const Values& sources, std::vector<Tensors>& derivatives) {
  if (!rule.max_order || !may_be_differentiated(sources)) return;
  Tensors source_tensors;
  has_matching_tensor(sources, [&](const Tensor& tensor) {
    if (!is_metadata_tensor(tensor)) source_tensors.push_back(tensor);
    return false;
  });
  for (Tensors& tensors : derivatives) {
    for (Tensor& derivative : tensors) {
      if (!derivative.defined()) continue;
      derivative = rt::call_by_name<Tensor>("gradsmith_eager::limit_order", "", derivative, source_tensors,
                                      Int(rule.max_order - 1), std::string(rule.name));
    }
  }
}

// Returns an empty result if `fused` fails a precondition or throws, as it does when it reads the last
// size of a 0-d tensor. The caller then runs the composite, which raises if the arguments are invalid.
template <typename Fused>
auto try_fused_kernel(const Operator& op, const Fused& fused) -> decltype(fused()) {
  try {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;  // Nothing differentiates fused code.
    if (op.is_fusion_supported()) return fused();
    ++kernel_counters.declines;
  } catch (const KernelPreconditionError&) {
    ++kernel_counters.declines;
  } catch (const c10::Error&) {
    ++kernel_counters.errors;
  }
  return {};
}

// Disables autocast in its scope, because a rule specifies its own dtypes.
struct NoAutocastGuard : c10::impl::ExcludeDispatchKeyGuard {
  NoAutocastGuard() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
};

}  // namespace gradsmith::eager
