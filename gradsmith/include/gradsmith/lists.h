// Operations on numbers, lists and shapes, with Python's semantics. Mirrors makers/runtime.py.
#pragma once

#include <gradsmith/types.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace gradsmith::rt {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <typename Result = void>
[[noreturn]] Result unsupported(const std::string& message) {
  C10_THROW_ERROR(NotImplementedError, message);
}

// Specializes a symbolic `value`, which adds a guard.
inline int64_t to_concrete(const Int& value) { return value.guard_int(__FILE__, __LINE__); }

inline Int mod(const Int& a, const Int& b) {
  TORCH_CHECK(b != 0, "integer modulo by zero");
  const Int remainder = a % b;
  return !remainder.is_heap_allocated() && remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

inline Int floordiv(const Int& a, const Int& b) {
  // Division of symbolic integers is already floor division.
  return a.is_heap_allocated() || b.is_heap_allocated() ? a / b : (a - mod(a, b)) / b;
}

inline Int min(const Int& a, const Int& b) { return a.min(b); }
inline Int max(const Int& a, const Int& b) { return a.max(b); }
inline Int abs(const Int& a) { return a.max(-a); }
inline double min(double a, double b) { return b < a ? b : a; }
inline double max(double a, double b) { return b > a ? b : a; }
inline double abs(double a) { return std::abs(a); }
inline double power(double base, double exponent) { return std::pow(base, exponent); }

inline double to_float(const Int& value) { return static_cast<double>(to_concrete(value)); }
inline double to_float(const Scalar& value) { return value.toDouble(); }
inline double to_float(bool value) { return value; }
inline Int to_int(bool value) { return value; }
inline Int to_int(double value) { return static_cast<int64_t>(value); }
inline Int floor(double value) { return to_int(std::floor(value)); }
inline Int ceil(double value) { return to_int(std::ceil(value)); }

template <typename T>
Int len(const std::vector<T>& values) { return static_cast<int64_t>(values.size()); }

inline size_t normalize_index(const Int& index, size_t size) {
  const int64_t position = to_concrete(index), count = static_cast<int64_t>(size);
  TORCH_CHECK_INDEX(-count <= position && position < count, "index ", position,
                    " is out of range for a list of length ", count);
  return position < 0 ? position + count : position;
}

template <typename T>
T index(const std::vector<T>& values, const Int& position) { return values[normalize_index(position, values.size())]; }

inline Int clamp_slice_bound(const Int& position, const Int& size) {
  return position < 0 ? (position + size).max(0) : position.min(size);
}

inline Int slice_length(const Int& size, const std::optional<Int>& start,
                        const std::optional<Int>& end) {
  return (clamp_slice_bound(end.value_or(size), size) - clamp_slice_bound(start.value_or(0), size)).max(0);
}

template <typename T>
std::vector<T> slice(const std::vector<T>& values, const std::optional<Int>& start,
                     const std::optional<Int>& end, int64_t step) {
  const Int size = len(values);
  const int64_t last = to_concrete(clamp_slice_bound(end.value_or(size), size));
  std::vector<T> sliced;
  for (int64_t i = to_concrete(clamp_slice_bound(start.value_or(0), size)); i < last; i += step)
    sliced.push_back(values[i]);
  return sliced;
}

template <typename T>
std::vector<T> concat(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

template <typename T>
std::vector<T> flatten(const std::vector<std::vector<T>>& lists) {
  std::vector<T> flattened;
  for (const auto& values : lists) flattened = concat(std::move(flattened), values);
  return flattened;
}

template <typename T>
std::vector<T> repeat(const std::vector<T>& values, const Int& count) {
  return flatten(std::vector<std::vector<T>>(to_concrete(count.max(0)), values));
}

template <typename T>
std::vector<T> reversed(const std::vector<T>& values) { return {values.rbegin(), values.rend()}; }

template <typename T>
const std::vector<T> exactly(const std::vector<T>& values, size_t count) {
  if (values.size() != count) {
    unsupported(c10::str("the formula unpacks ", count, " values, but there are ", values.size()));
  }
  return values;
}

template <typename T>
std::vector<T> compact(const std::vector<std::optional<T>>& values) {
  std::vector<T> present;
  for (const auto& value : values) {
    if (value) present.push_back(*value);
  }
  return present;
}

inline Tensors compact(Tensors values) {
  std::erase_if(values, [](const Tensor& tensor) { return !tensor.defined(); });
  return values;
}

template <typename T, typename Item>
bool contains(const std::vector<T>& values, const Item& item) {
  return std::find(values.begin(), values.end(), item) != values.end();
}

inline Int find(const Ints& values, const Int& item) {
  const auto match = std::find(values.begin(), values.end(), item);
  TORCH_CHECK_VALUE(match != values.end(), item, " is not in the list");
  return match - values.begin();
}

// Like `zip`, it stops at the end of the shortest list.
template <typename Function, typename... Lists>
auto map(const Function& function, const Lists&... lists) {
  std::vector<decltype(function(lists[0]...))> results;
  for (size_t i = 0; ((i < lists.size()) && ...); ++i) results.push_back(function(lists[i]...));
  return results;
}

// Returns `first`, followed by the state after each item. Packages of release 0.1.0 call it.
template <typename Function, typename First, typename List>
auto scan(const Function& step, const First& first, const List& items) {
  std::vector<decltype(step(first, items[0]))> states;
  states.emplace_back(first);
  for (const auto& item : items) states.push_back(step(states.back(), item));
  return states;
}

inline Ints range(const Int& start, const Int& stop, const Int& step) {
  const int64_t end = to_concrete(stop), stride = to_concrete(step);
  TORCH_CHECK_VALUE(stride != 0, "the step of a range must not be 0");
  Ints values;
  for (int64_t i = to_concrete(start); stride > 0 ? i < end : i > end; i += stride) values.emplace_back(i);
  return values;
}

inline Ints sorted(Ints values) {
  std::stable_sort(values.begin(), values.end());
  return values;
}

template <typename Combine>
Int fold(const Ints& values, Int start, const Combine& combine) {
  for (const Int& value : values) start = combine(start, value);
  return start;
}

inline Int total(const Ints& values) { return fold(values, 0, std::plus<>()); }
inline Int product(const Ints& values) { return fold(values, 1, std::multiplies<>()); }
inline Int min_of(const Ints& values) { return fold(values, index(values, 0), std::mem_fn(&Int::min)); }
inline Int max_of(const Ints& values) { return fold(values, index(values, 0), std::mem_fn(&Int::max)); }
inline double total(const std::vector<double>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
inline bool any(const std::vector<bool>& values) { return contains(values, true); }
inline bool all(const std::vector<bool>& values) { return !contains(values, false); }

inline Ints shape(const Tensor& tensor) { return tensor.sym_sizes().vec(); }
inline Ints strides(const Tensor& tensor) { return tensor.sym_strides().vec(); }
inline Int ndim(const Tensor& tensor) { return tensor.dim(); }
inline Int size(const Tensor& tensor, const Int& dim) { return tensor.sym_size(to_concrete(dim)); }

inline Ints broadcast(Ints first, Ints second) {
  if (first.size() < second.size()) first.swap(second);
  const size_t rank_difference = first.size() - second.size();
  for (size_t i = 0; i < second.size(); ++i) {
    if (first[rank_difference + i] == 1) first[rank_difference + i] = second[i];
  }
  return first;
}

inline Ints product_shape(const Ints& left, const Ints& right) {
  const Ints batch = broadcast(slice(left, {}, -2, 1), slice(right, {}, -2, 1));
  return concat(concat(batch, slice(left, -2, -1, 1)), right.size() > 1 ? Ints{right.back()} : Ints{});
}

inline Ints reduced_dims(const Ints& shape, const std::optional<Ints>& dims) {
  if (!dims || dims->empty() || shape.empty()) return range(0, len(shape), 1);
  return sorted(map([&](const Int& dim) { return mod(dim, len(shape)); }, *dims));
}

inline Int reduced_count(const Ints& shape, const std::optional<Ints>& dims) {
  return product(map([&](const Int& dim) { return index(shape, dim); }, reduced_dims(shape, dims)));
}

inline Ints kept_shape(Ints shape, const std::optional<Ints>& dims) {
  for (const Int& dim : reduced_dims(shape, dims)) shape[to_concrete(dim)] = 1;
  return shape;
}

}  // namespace gradsmith::rt
