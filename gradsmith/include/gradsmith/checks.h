// The runtime functions of `assert` and `raise`. Mirrors makers/checks.py.
#pragma once

#include <gradsmith/types.h>

#include <charconv>
#include <cstdio>
#include <string>

namespace gradsmith::rt {

template <typename Exception>
[[noreturn]] void throw_error(const std::string& message) {
  throw Exception({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, message);
}

// Returns `default_value` for a tensor without values, such as one that is being traced.
inline bool get_truth_value(const Tensor& tensor, bool default_value) {
  const bool has_values = !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
  return has_values ? tensor.is_nonzero() : default_value;
}

// `style` is "repr", the name of a sequence class, or a format specification such as ".3f".
inline std::string format_value(double value, const std::string& style) {
  char text[512];
  if (!style.empty() && std::string("efg").find(style.back()) != std::string::npos) {
    std::snprintf(text, sizeof text, ("%" + style).c_str(), value);
    return text;
  }
  const bool is_fixed = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string digits(text, std::to_chars(text, std::end(text), value, format).ptr);
  return is_fixed && digits.find('.') == std::string::npos ? digits + ".0" : digits;
}

inline std::string format_value(const Int& value, const std::string&) { return c10::str(value); }

inline std::string format_value(bool value, const std::string&) { return value ? "True" : "False"; }

inline std::string format_value(const std::string& value, const std::string& style) {
  return style.empty() ? value : "'" + value + "'";
}

inline std::string format_value(const Scalar& value, const std::string& style) {
  return value.isFloatingPoint() ? format_value(value.toDouble(), style) : c10::str(value);
}

inline std::string format_value(at::ScalarType value, const std::string&) {
  return c10::str("torch.", c10::getDtypeNames(value).first);
}

inline std::string format_value(at::Device value, const std::string&) { return value.str(); }

template <typename T>
std::string format_value(const std::vector<T>& values, const std::string& style) {
  std::string text;
  for (const T& value : values) text += (text.empty() ? "" : ", ") + format_value(value, "repr");
  if (style == "tuple") return "(" + text + (values.size() == 1 ? ",)" : ")");
  return style == "list" ? "[" + text + "]" : style + "([" + text + "])";
}

template <typename T>
std::string format_value(const std::optional<T>& value, const std::string& style) {
  return value ? format_value(*value, style) : "None";
}

}  // namespace gradsmith::rt
