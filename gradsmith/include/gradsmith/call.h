// Calls operators through the dispatcher, converting the formula language's types to ATen's.
#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/List.h>
#include <gradsmith/types.h>

#include <array>

namespace gradsmith::rt {
namespace detail {

// The owning type that stores an argument while the operator holds a non-owning reference to it.
template <typename T>
struct Owner { using type = T; };
template <typename T>
struct Owner<c10::ArrayRef<T>> { using type = std::vector<T>; };
template <>
struct Owner<at::ITensorListRef> { using type = Tensors; };
template <>
struct Owner<std::string_view> { using type = std::string; };
template <typename T>
struct Owner<c10::OptionalArrayRef<T>> { using type = std::optional<std::vector<T>>; };
template <typename T>
struct Owner<std::optional<T>> { using type = std::optional<typename Owner<T>::type>; };

template <typename Destination, typename Source>
Destination convert(const Source& source) {
  if constexpr (std::is_same_v<Destination, Source>) {
    return source;
  } else if constexpr (std::is_same_v<Source, std::nullopt_t>) {
    return Destination();
  } else if constexpr (kIs<Destination, std::optional>) {
    using Inner = typename Destination::value_type;
    if constexpr (std::is_same_v<Source, Tensor>) {
      return source.defined() ? Destination(source) : Destination();
    } else if constexpr (kIs<Source, std::optional>) {
      return source ? Destination(detail::convert<Inner>(*source)) : Destination();
    } else {
      return Destination(detail::convert<Inner>(source));
    }
  } else if constexpr (kIs<Source, std::vector>) {
    Destination items{};
    for (size_t i = 0; i < source.size(); ++i) {
      auto item = detail::convert<typename Destination::value_type>(typename Source::value_type(source[i]));
      if constexpr (requires { items.push_back(item); }) {
        items.push_back(std::move(item));
      } else {
        items.at(i) = item;
      }
    }
    return items;
  } else if constexpr (std::is_same_v<Source, Int> && std::is_same_v<Destination, int64_t>) {
    return source.guard_int(__FILE__, __LINE__);
  } else {
    return Destination(source);
  }
}

template <typename Parameter>
class Argument {
 public:
  template <typename Source>
  Argument(const Source& source) : owned_(detail::convert<Owned>(source)) {}

  decltype(auto) get() const {
    if constexpr (std::is_same_v<Owned, Parameter>) {
      return (owned_);
    } else if constexpr (kIs<Owned, std::optional>) {
      return owned_ ? Parameter(*owned_) : Parameter();
    } else if constexpr (kIs<Owned, std::vector>) {
      return Parameter(c10::ArrayRef(owned_));
    } else {
      return Parameter(owned_);
    }
  }

 private:
  using Owned = typename Owner<Parameter>::type;
  Owned owned_;
};

template <typename Op, typename Schema = typename Op::schema>
struct Caller;

template <typename Op, typename Result, typename... Parameters>
struct Caller<Op, Result(Parameters...)> {
  Result operator()(const Argument<std::remove_cvref_t<Parameters>>&... arguments) const {
    return Op::call(arguments.get()...);
  }
};

}  // namespace detail

// `call<aten::sum_dim_IntList>(x, dims, true, std::nullopt)` takes every argument in order.
template <typename Op>
inline constexpr detail::Caller<Op> call{};

// Defined in backend.cpp, so that no other translation unit includes the dispatcher's headers.
Values call_boxed(const char* name, const char* overload, Values arguments);

// Calls an operator that has no ATen header, such as a generated or user-defined one.
template <typename Result, typename... Arguments>
Result call_by_name(const char* name, const char* overload, const Arguments&... arguments) {
  const Values results = call_boxed(name, overload, {box(arguments)...});
  if constexpr (kIs<Result, std::tuple>) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return Result{unbox<std::tuple_element_t<I, Result>>(results.at(I))...};
    }(std::make_index_sequence<std::tuple_size_v<Result>>());
  } else {
    return unbox<Result>(results.at(0));
  }
}

}  // namespace gradsmith::rt
