// The base of every generated grad maker. Mirrors makers/base.py.
#pragma once

#include <gradsmith/runtime.h>

#include <string_view>

namespace gradsmith {

// A list of names, stored as one string with single spaces as separators.
class Names {
 public:
  constexpr Names(const char* text = "") : text_(text) {}

  // Returns the index of `name`, or -1 if it is absent.
  int find_index(std::string_view name) const {
    for (int index = 0; !at(index).empty(); ++index) {
      if (at(index) == name) return index;
    }
    return -1;
  }

  bool contains(std::string_view name) const { return find_index(name) >= 0; }

  std::string_view at(size_t index) const {
    const char* start = text_;
    for (; index > 0 && *start; ++start) index -= *start == ' ';
    const char* end = start;
    while (*end && *end != ' ') ++end;
    return {start, end};
  }

 private:
  const char* text_;
};

struct Rule {
  const char* name;
  Names inputs;
  Names outputs = "out";
  // The inputs that get a gradient, and the outputs whose gradients the rule reads.
  Names gradients;
  Names seeds = "out";
  Names non_differentiable = "";
  bool supports_complex = false;
  int max_order = 0;  // 0 means unlimited.
  const char* why_no_tangents = "forward mode is not generated for it";
};

// One call of the forward op. An absent tensor or gradient is `IValue()`.
struct Call {
  Values arguments;  // Tensors and attributes, in schema order.
  Values results;
  Values result_grads;
  // For each argument, one flag for each of its tensors. Missing flags are false.
  std::vector<std::vector<bool>> needs;
};

class GradMaker {
 public:
  virtual ~GradMaker() = default;

  // Returns, for each argument, either one gradient per tensor or an empty list.
  // An undefined tensor is a gradient that is zero or not required.
  std::vector<Tensors> run(bool as_composite = false) {
    check_rule_supports_call();
    derivatives_.assign(call_.arguments.size(), {});
    bool has_output_grad = false, needs_any_grad = false;
    for (const IValue& grad : call_.result_grads) has_output_grad |= has_defined_tensor(grad);
    for (size_t index = 0; index < call_.needs.size(); ++index) {
      needs_any_grad |= needs_grad_at(index) && rule_.gradients.contains(rule_.inputs.at(index));
    }
    if (has_output_grad && needs_any_grad) as_composite ? composite() : kernel();
    return std::move(derivatives_);
  }

  // Returns the tangents of each output. `needs` marks the inputs that have a tangent.
  std::vector<Tensors> run_forward_mode(Values input_tangents) {
    check_rule_supports_call();
    input_tangents_ = std::move(input_tangents);
    derivatives_.assign(call_.results.size(), {});
    tangents();
    return std::move(derivatives_);
  }

 protected:
  GradMaker(const Rule& rule, Call call) : rule_(rule), call_(std::move(call)) {
    call_.needs.resize(call_.arguments.size());
    for (size_t index = 0; index < call_.result_grads.size(); ++index) {
      if (rule_.non_differentiable.contains(rule_.outputs.at(index))) call_.result_grads[index] = IValue();
    }
  }

  virtual void composite() = 0;
  virtual void kernel() { composite(); }
  virtual void tangents() { rt::unsupported(c10::str(rule_.name, ": ", rule_.why_no_tangents, ".")); }

  template <typename T>
  T input(const char* name) const { return unbox<T>(call_.arguments.at(rule_.inputs.find_index(name))); }
  template <typename T>
  T output(const char* name) const { return unbox<T>(call_.results.at(rule_.outputs.find_index(name))); }
  template <typename T>
  T output_grad(const char* name) const { return unbox<T>(call_.result_grads.at(rule_.outputs.find_index(name))); }
  template <typename T>
  T tangent(const char* name) const { return unbox<T>(input_tangents_.at(rule_.inputs.find_index(name))); }

  bool needs(const char* name) const { return needs_grad_at(rule_.inputs.find_index(name)); }

  std::vector<bool> needs_each(const std::string& name) const {
    const int index = rule_.inputs.find_index(name);
    std::vector<bool> flags = call_.needs[index];
    flags.resize(get_tensors(call_.arguments[index]).size());
    return flags;
  }

  // Sets the gradient of input `name`, converted to that input's shape and dtype.
  template <typename Grad>
  void bind(const char* name, const Grad& grad) {
    const int index = rule_.inputs.find_index(name);
    derivatives_[index] = fit_to_primals(to_tensor_list(grad), call_.arguments[index], &call_.needs[index]);
  }

  template <typename Tangent>
  void bind_tangent(const char* name, const Tangent& tangent) {
    const int index = rule_.outputs.find_index(name);
    derivatives_[index] = fit_to_primals(to_tensor_list(tangent), call_.results[index], nullptr);
  }

 private:
  static Tensors to_tensor_list(const Tensor& grad) { return grad.defined() ? Tensors{grad} : Tensors(); }
  static Tensors to_tensor_list(const std::optional<Tensors>& grads) { return grads.value_or(Tensors()); }

  Tensors fit_to_primals(Tensors grads, const IValue& primal, const std::vector<bool>* required_flags) const {
    const Tensors primal_tensors = get_tensors(primal);
    TORCH_CHECK(grads.empty() || grads.size() == primal_tensors.size(), rule_.name, " returned ", grads.size(),
                " gradients for ", primal_tensors.size(), " tensors");
    for (size_t i = 0; i < grads.size(); ++i) {
      const bool is_required = !required_flags || (i < required_flags->size() && (*required_flags)[i]);
      grads[i] = is_required && grads[i].defined() ? rt::fit(grads[i], primal_tensors[i]) : Tensor();
    }
    return grads;
  }

  bool needs_grad_at(size_t index) const { return rt::any(call_.needs[index]); }

  static bool has_defined_tensor(const IValue& grad) {
    if (grad.isList()) return std::ranges::any_of(grad.toListRef(), has_defined_tensor);
    return grad.isTensor() && grad.toTensor().defined();
  }

  static bool is_complex(const IValue& value) {
    if (value.isList()) return std::ranges::any_of(value.toListRef(), is_complex);
    return value.isComplexDouble() || (has_defined_tensor(value) && value.toTensor().is_complex());
  }

  void check_rule_supports_call() const {
    for (size_t index = 0; index < call_.needs.size(); ++index) {
      const std::string_view name = rule_.inputs.at(index);
      if (needs_grad_at(index) && !rule_.gradients.contains(name) && !rule_.non_differentiable.contains(name)) {
        rt::unsupported(c10::str(rule_.name, " has no rule for `", name, "`."));
      }
    }
    for (size_t index = 0; index < call_.result_grads.size(); ++index) {
      const std::string_view name = rule_.outputs.at(index);
      if (has_defined_tensor(call_.result_grads[index]) && !rule_.seeds.contains(name)) {
        rt::unsupported(c10::str(rule_.name, " has no rule for the gradient of output `", name, "`."));
      }
    }
    if (!rule_.supports_complex && (std::ranges::any_of(call_.arguments, is_complex) ||
                                    std::ranges::any_of(call_.results, is_complex))) {
      rt::unsupported(c10::str(rule_.name, " does not support complex values."));
    }
  }

  const Rule& rule_;
  Call call_;
  Values input_tangents_;
  std::vector<Tensors> derivatives_;
};

}  // namespace gradsmith
