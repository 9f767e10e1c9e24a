// The types of the formula language. An absent tensor is an undefined `Tensor`.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace gradsmith {

using at::Scalar;
using at::Tensor;
using c10::IValue;
using Int = c10::SymInt;
using Ints = std::vector<Int>;
using Tensors = std::vector<Tensor>;
using Values = std::vector<IValue>;

template <typename T, template <typename...> class Template>
inline constexpr bool kIs = false;
template <template <typename...> class Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename T>
T unbox(const IValue& value);

// A `Scalar` or `IntArray` attribute may be passed as a tensor.
inline Scalar read_scalar(const Tensor& tensor) {
  TORCH_CHECK(tensor.numel() == 1, "a scalar attribute must have one element, but its tensor has shape ",
              tensor.sizes());
  return tensor.item();
}

template <typename T>
T read_scalar_list(const Tensor& tensor) {
  TORCH_CHECK(tensor.dim() <= 1, "a list attribute must have at most one dimension, but its tensor has shape ",
              tensor.sizes());
  T items;
  for (const Tensor& item : tensor.reshape({-1}).unbind()) items.push_back(unbox<typename T::value_type>(item));
  return items;
}

template <typename T>
T unbox(const IValue& value) {
  if constexpr (std::is_same_v<T, Scalar> || std::is_same_v<T, Int>) {
    if (value.isTensor()) return IValue(read_scalar(value.toTensor())).to<T>();
  } else if constexpr (std::is_same_v<T, Ints> || std::is_same_v<T, std::vector<Scalar>>) {
    if (value.isTensor()) return read_scalar_list<T>(value.toTensor());
  }
  if constexpr (std::is_same_v<T, Tensor>) {
    return value.isNone() ? Tensor() : value.toTensor();
  } else if constexpr (kIs<T, std::optional>) {
    return value.isNone() ? T() : T(unbox<typename T::value_type>(value));
  } else if constexpr (kIs<T, std::vector>) {
    T items;
    for (const IValue& item : value.toListRef()) items.push_back(unbox<typename T::value_type>(item));
    return items;
  } else if constexpr (std::is_same_v<T, double>) {
    return value.isSymInt() || value.isSymFloat() || !value.isDouble() ? value.toScalar().toDouble()
                                                                       : value.toDouble();
  } else {
    return value.to<T>();
  }
}

inline IValue box(const Tensor& tensor) { return tensor.defined() ? IValue(tensor) : IValue(); }

inline IValue box(const Tensors& tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) continue;
    c10::List<std::optional<Tensor>> optional_tensors;
    for (const Tensor& element : tensors)
      optional_tensors.push_back(element.defined() ? std::optional(element) : std::nullopt);
    return optional_tensors;
  }
  return tensors;
}

template <typename T>
IValue box(const T& value) {
  if constexpr (kIs<T, std::optional>) {
    return value ? box(*value) : IValue();
  } else if constexpr (std::is_same_v<T, Ints>) {
    return c10::SymIntArrayRef(value);
  } else {
    return value;
  }
}

inline bool is_tensor_list(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

// Returns the tensor or the list of tensors in `value`, and an empty list for any other type.
inline Tensors get_tensors(const IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  return is_tensor_list(value) ? unbox<Tensors>(value) : Tensors();
}

// Returns a tensor with the metadata of `reference_tensor` and no storage, for a value that a rule does not read.
inline Tensor make_metadata_tensor(const Tensor& reference_tensor, at::ScalarType dtype) {
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::DispatchKeySet(),
                                                   c10::scalarTypeToTypeMeta(dtype), reference_tensor.device());
  impl->set_sizes_and_strides(reference_tensor.sym_sizes(), reference_tensor.sym_strides(),
                              reference_tensor.sym_storage_offset());
  return Tensor(std::move(impl));
}

inline bool is_metadata_tensor(const Tensor& tensor) {
  return tensor.defined() && !tensor.has_storage() &&
         tensor.key_set().highestBackendKey() == c10::BackendComponent::InvalidBit;
}

}  // namespace gradsmith
