// The built-in functions of the formula language. Mirrors makers/runtime.py.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/_conj_physical_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real_ops.h>
#include <gradsmith/call.h>
#include <gradsmith/checks.h>
#include <gradsmith/lists.h>
#include <gradsmith/loops.h>
#include <torch/headeronly/version.h>

namespace gradsmith {

namespace aten = at::_ops;

namespace rt {

inline bool torch_at_least(const Int& major, const Int& minor) {
  return std::pair<int64_t, int64_t>(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR) >=
         std::pair(to_concrete(major), to_concrete(minor));
}

// Sums the dimensions that were broadcast, and broadcasts those that were summed.
inline Tensor sum_to(Tensor grad, c10::SymIntArrayRef shape) {
  if (grad.sym_sizes().equals(shape)) return grad;
  const Ints grad_shape = rt::shape(grad);
  const int64_t rank = std::ssize(grad_shape), rank_difference = rank - std::ssize(shape);
  std::vector<int64_t> leading_dims, summed_dims;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (dim < rank_difference) leading_dims.push_back(dim);
    if (dim < rank_difference || (shape[dim - rank_difference] == 1 && grad_shape[dim] != 1))
      summed_dims.push_back(dim);
  }
  const bool keepdim = summed_dims.size() > leading_dims.size();
  if (!summed_dims.empty()) grad = grad.sum(summed_dims, keepdim);
  if (keepdim && !leading_dims.empty()) grad = grad.squeeze(leading_dims);
  return grad.sym_sizes().equals(shape) ? grad : grad.expand_symint(shape);
}

inline Tensor copy_to(const Tensor& tensor, at::ScalarType dtype, std::optional<at::Device> device) {
  return aten::_to_copy::call(tensor, dtype, {}, device, {}, false, {});
}

// Converts `grad` to the shape, dtype and device of `primal`.
inline Tensor fit(Tensor grad, const Tensor& primal) {
  if (grad.is_complex() && !primal.is_complex()) {
    grad = aten::view_as_real::call(grad.resolve_conj()).select(-1, 0);
  }
  grad = rt::sum_to(std::move(grad), primal.sym_sizes());
  const bool is_matching = grad.dtype() == primal.dtype() && grad.device() == primal.device();
  return is_matching ? grad : copy_to(grad, primal.scalar_type(), primal.device());
}

inline Tensor cast(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  return is_metadata_tensor(tensor) ? make_metadata_tensor(tensor, dtype) : copy_to(tensor, dtype, {});
}

inline Tensor conj(const Tensor& tensor) {
  return tensor.is_complex() ? aten::_conj_physical::call(tensor) : tensor;
}

inline Scalar conj(const Scalar& value) { return value.isComplex() ? value.conj() : value; }

inline bool is_narrow(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

inline at::ScalarType wide_dtype(at::ScalarType dtype) { return is_narrow(dtype) ? at::kFloat : dtype; }

inline Tensor widen(const Tensor& tensor) {
  return tensor.defined() ? cast(tensor, wide_dtype(tensor.scalar_type())) : tensor;
}

inline Tensors widen(const Tensors& tensors) {
  return map([](const Tensor& tensor) { return widen(tensor); }, tensors);
}

inline std::optional<Tensors> widen(const std::optional<Tensors>& tensors) {
  return tensors ? std::optional(widen(*tensors)) : std::nullopt;
}

// Computes the floating dtype that a set of tensors and dtypes promotes to.
class DtypePromotion {
 public:
  void add(at::ScalarType dtype, bool has_dims = true) {
    if (!at::isFloatingType(dtype)) return;
    auto& promoted = has_dims ? with_dims_ : without_dims_;
    promoted = promoted ? at::promoteTypes(*promoted, dtype) : dtype;
  }
  void add(const Tensor& tensor) {
    if (!tensor.defined()) return;
    add(tensor.scalar_type(), tensor.dim() > 0);
    if (device_.is_cpu()) device_ = tensor.device();
  }
  void add(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) add(tensor);
  }
  template <typename T>
  void add(const std::optional<T>& source) {
    if (source) add(*source);
  }

  // As in PyTorch, 0-d tensors determine the dtype only if there are no other tensors.
  std::optional<at::ScalarType> get_dtype() const { return with_dims_ ? with_dims_ : without_dims_; }

  at::Device get_device() const { return device_; }

 private:
  std::optional<at::ScalarType> with_dims_, without_dims_;
  at::Device device_ = at::kCPU;
};

template <typename... Sources>
at::ScalarType result_dtype(const Sources&... sources) {
  DtypePromotion promotion;
  (promotion.add(sources), ...);
  return promotion.get_dtype().value_or(at::kFloat);
}

// Returns a 0-d tensor in the floating compute dtype of the tensors and dtypes `sources`.
template <typename... Sources>
Tensor to_tensor(const Scalar& number, const Sources&... sources) {
  DtypePromotion promotion;
  (promotion.add(sources), ...);
  at::TensorOptions options(promotion.get_device());
  if (const auto dtype = promotion.get_dtype()) options = options.dtype(wide_dtype(*dtype));
  return at::full({}, number, options);
}

// Rounds a widened result to the dtype that `sources` promote to.
template <typename Value, typename... Sources>
Value narrow(const Value& value, const Sources&... sources) {
  if constexpr (std::is_same_v<Value, Tensors>) {
    return map([&](const Tensor& element) { return rt::narrow(element, sources...); }, value);
  } else {
    const at::ScalarType dtype = result_dtype(sources...);
    return value.scalar_type() == at::kFloat && is_narrow(dtype) ? cast(value, dtype) : value;
  }
}

// Returns the values of `tensor`, detached where `is_taken` is false.
inline Tensor shield(const Tensor& tensor, const Tensor& is_taken) {
  return tensor.where(is_taken, tensor.detach());
}

inline Tensor accumulate(const Tensor& first, const Tensor& second) {
  return !first.defined() ? second : !second.defined() ? first : first + second;
}

// Adds `tensors` as Python's `sum` does, whose initial 0 promotes a bool to int64.
inline Tensor add_all(const Tensors& tensors) {
  Tensor sum;
  for (const Tensor& tensor : tensors) {
    sum = accumulate(sum, tensor);
    if (sum.defined() && sum.scalar_type() == at::kBool) sum = sum.to(at::kLong);
  }
  return sum;
}

// Returns the gradient of a list of `length` tensors, from the gradients of its elements at `indices`.
inline Tensors scatter(const Tensors& grads, const Ints& indices, const Int& length) {
  Tensors sums(to_concrete(length));
  for (size_t i = 0; i < grads.size() && i < indices.size(); ++i) {
    if (!grads[i].defined()) continue;
    Tensor& sum = sums[normalize_index(indices[i], sums.size())];
    sum = accumulate(sum, grads[i]);
  }
  return sums;
}

// Returns a function that calls `compute` on first use, and caches the result.
template <typename Compute, typename Value = std::invoke_result_t<Compute>>
auto once(Compute compute) {
  return [compute, value = std::optional<Value>()]() mutable -> const Value& {
    if (!value) value.emplace(compute());
    return *value;
  };
}

template <typename Selector>
double get_dtype_limit(at::ScalarType dtype, const Selector& select_limit) {
  switch (c10::toRealValueType(dtype)) {
    case at::kHalf: return select_limit(std::numeric_limits<at::Half>());
    case at::kBFloat16: return select_limit(std::numeric_limits<at::BFloat16>());
    case at::kFloat: return select_limit(std::numeric_limits<float>());
    case at::kDouble: return select_limit(std::numeric_limits<double>());
    default: unsupported(c10::str("finfo needs a floating dtype, got ", dtype));
  }
}

inline double finfo_eps(at::ScalarType dtype) {
  return get_dtype_limit(dtype, [](auto limits) { return limits.epsilon(); });
}
inline double finfo_tiny(at::ScalarType dtype) {
  return get_dtype_limit(dtype, [](auto limits) { return limits.min(); });
}
inline double finfo_min(at::ScalarType dtype) {
  return get_dtype_limit(dtype, [](auto limits) { return limits.lowest(); });
}
inline double finfo_max(at::ScalarType dtype) {
  return get_dtype_limit(dtype, [](auto limits) { return limits.max(); });
}

}  // namespace rt
}  // namespace gradsmith
