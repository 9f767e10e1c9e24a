// Validates a launch, allocates its outputs, and describes its tensors as rows.
#pragma once

#include <gradsmith/fusion/allocator.h>
#include <gradsmith/fusion/launch.h>

namespace gradsmith::fusion {

using Sizes = c10::SmallVector<int64_t, 6>;

inline constexpr int64_t kMaxLaneCount = 64;  // An upper bound of `Lanes<T>::kCount`.

// The size of a buffer for `width` elements, with room for a full `Lanes` at its last element.
inline int64_t get_padded_width(int64_t width) { return (width / kMaxLaneCount + 2) * kMaxLaneCount; }

template <typename T>
T* align_to_cache_line(T* address) {
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(address) + 63) & ~uintptr_t{63});
}

inline void check_precondition(bool condition) {
  if (!condition) throw KernelPreconditionError();
}

// An input or an output, with its strides in the iteration space of the launch.
struct Operand {
  Tensor tensor;  // Undefined for a disabled output, and for an input that no enabled output uses.
  unsigned flags = 0;
  Sizes row_strides;  // One for each of the launch's leading dimensions; 0 where it is broadcast.
  int64_t width = 0, column_stride = 0;
  bool is_broadcast = false;

  bool is_per_row() const { return flags & kPerRow; }
};

class Plan {
 public:
  Plan(Layout layout, c10::ArrayRef<Input> launch_inputs, c10::ArrayRef<Output> launch_outputs,
       const Preconditions& preconditions)
      : layout(layout), inputs(launch_inputs.size()), outputs(launch_outputs.size()), results(launch_outputs.size()) {
    check_precondition(rt::all(preconditions.shape_conditions));
    for (size_t i = 0; i < launch_inputs.size(); ++i) add_input(launch_inputs[i], inputs[i]);
    // A kernel may have only integer inputs, which it casts.
    if (dtype == at::ScalarType::Undefined && !preconditions.compute_dtypes.empty())
      dtype = preconditions.compute_dtypes[0];
    check_precondition(dtype == at::kFloat || dtype == at::kDouble);
    for (const at::ScalarType expected : preconditions.compute_dtypes) check_precondition(expected == dtype);
    for (const Output& output : launch_outputs) {
      if (output.is_enabled) extend_iteration_space(C10_AS_INTARRAYREF_SLOW(output.shape));
    }
    for (const Int& expected : preconditions.row_widths) check_precondition(expected < 0 || expected == width);
    for (Operand& input : inputs) compute_strides(input);
    for (size_t i = 0; i < launch_outputs.size(); ++i) add_output(launch_outputs[i], i);
    // A sum across rows would count a broadcast gradient more than once.
    const bool has_cross_row_sum = std::ranges::any_of(outputs, &Operand::is_broadcast);
    for (const Operand& input : inputs)
      check_precondition(!(has_cross_row_sum && input.is_broadcast && (input.flags & kGradient)));
    if (layout == Layout::kElementwise) coalesce_rows();
  }

  // Merges the last two leading dimensions, while every operand's rows are evenly spaced across them.
  void coalesce_leading_dims() {
    while (leading_sizes.size() > 1) {
      const int64_t inner_size = leading_sizes.back(), outer_size = leading_sizes.end()[-2];
      const auto is_evenly_spaced = [&](const Operand& operand) {
        return !operand.tensor.defined() || inner_size == 1 || outer_size == 1 ||
               operand.row_strides.end()[-2] == operand.row_strides.back() * inner_size;
      };
      if (!std::ranges::all_of(inputs, is_evenly_spaced) || !std::ranges::all_of(outputs, is_evenly_spaced)) return;
      leading_sizes.pop_back();
      leading_sizes.back() *= inner_size;
      for (auto* operands : {&inputs, &outputs}) {
        for (Operand& operand : *operands) {
          if (!operand.tensor.defined()) continue;
          const int64_t inner_stride = operand.row_strides.pop_back_val();
          if (inner_size > 1) operand.row_strides.back() = inner_stride;
        }
      }
    }
  }

  Layout layout;
  at::ScalarType dtype = at::ScalarType::Undefined;
  Sizes leading_sizes;
  int64_t width = 1;
  c10::SmallVector<Operand, 6> inputs, outputs;
  Tensors results;

 private:
  void add_input(const Input& input, Operand& operand) {
    const Tensor& tensor = input.tensor;
    if (!tensor.defined() || is_metadata_tensor(tensor)) return;
    check_precondition(tensor.is_cpu() && tensor.has_storage() && !tensor.is_neg() && !tensor._is_zerotensor());
    if (input.flags & kMask) {
      check_precondition(tensor.scalar_type() == at::kBool);
    } else if (tensor.is_floating_point()) {
      const at::ScalarType compute_dtype = rt::wide_dtype(tensor.scalar_type());
      check_precondition((compute_dtype == at::kFloat || compute_dtype == at::kDouble) &&
                         (dtype == compute_dtype || dtype == at::ScalarType::Undefined));
      dtype = compute_dtype;
    } else {
      check_precondition(input.flags & kAnyNumbers);
    }
    operand.tensor = tensor, operand.flags = input.flags;
    extend_iteration_space(tensor.sizes());
  }

  // Extends the iteration space so that `shape` broadcasts to it.
  void extend_iteration_space(at::IntArrayRef shape) {
    if (shape.empty()) return;
    check_precondition(c10::multiply_integers(shape) > 0);
    width = std::max(width, shape.back());
    const auto leading = shape.slice(0, shape.size() - 1);
    if (leading.size() > leading_sizes.size())
      leading_sizes.insert(leading_sizes.begin(), leading.size() - leading_sizes.size(), 1);
    for (size_t i = 0; i < leading.size(); ++i) {
      int64_t& size = leading_sizes[leading_sizes.size() - leading.size() + i];
      check_precondition(size == 1 || leading[i] == 1 || size == leading[i]);
      size = std::max(size, leading[i]);
    }
  }

  void compute_strides(Operand& operand) const {
    if (!operand.tensor.defined()) return;
    const auto sizes = operand.tensor.sizes(), strides = operand.tensor.strides();
    const int64_t tensor_width = sizes.empty() ? 1 : sizes.back();
    operand.width = operand.is_per_row() ? 1 : layout == Layout::kSlices ? tensor_width : width;
    check_precondition(tensor_width == operand.width || tensor_width == 1);
    operand.column_stride = tensor_width == 1 ? operand.width == 1 : strides.back();
    operand.is_broadcast = tensor_width != operand.width;
    for (int64_t dim = 0, tensor_dim = std::ssize(sizes) - 1 - std::ssize(leading_sizes);
         dim < std::ssize(leading_sizes); ++dim, ++tensor_dim) {
      const bool has_dim = tensor_dim >= 0 && sizes[tensor_dim] > 1;
      operand.row_strides.push_back(has_dim ? strides[tensor_dim] : 0);
      operand.is_broadcast |= !has_dim && leading_sizes[dim] > 1;
    }
  }

  void add_output(const Output& output, size_t index) {
    if (!output.is_enabled) return;
    const auto shape = C10_AS_INTARRAYREF_SLOW(output.shape);
    const at::ScalarType stored_dtype = dtype == at::kFloat && rt::is_narrow(output.dtype) ? output.dtype : dtype;
    if (output.duplicate_of >= 0) {
      const Tensor& duplicate_output = results[output.duplicate_of];
      if (duplicate_output.defined() && duplicate_output.sizes() == shape &&
          duplicate_output.scalar_type() == stored_dtype) {
        results[index] = duplicate_output;
        return;
      }
    }
    Operand& operand = outputs[index];
    operand.tensor = results[index] = allocate_output(shape, stored_dtype);
    operand.flags = output.flags;
    compute_strides(operand);
    check_precondition(!operand.is_broadcast || (output.flags & kGradient));
  }

  // Merges the last leading dimension into the width, while every operand is contiguous across it.
  void coalesce_rows() {
    const auto is_contiguous_across_rows = [&](const Operand& operand) {
      return !operand.tensor.defined() || leading_sizes.back() == 1 ||
             operand.row_strides.back() == operand.column_stride * width;
    };
    while (!leading_sizes.empty() && std::ranges::all_of(inputs, is_contiguous_across_rows) &&
           std::ranges::all_of(outputs, is_contiguous_across_rows)) {
      width *= leading_sizes.pop_back_val();
      for (auto* operands : {&inputs, &outputs}) {
        for (Operand& operand : *operands) {
          if (operand.tensor.defined()) operand.width = width, operand.row_strides.pop_back();
        }
      }
    }
  }
};

}  // namespace gradsmith::fusion
