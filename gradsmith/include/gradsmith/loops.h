// The runtime functions of loops and subscript assignment. Mirrors makers/loops.py.
//
// A region is a mode, then `dim, start, stop, step` for each subscript in turn. A step of 0 selects
// the index `start`. An empty region is skipped, and an undefined value is zero.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <gradsmith/lists.h>

namespace gradsmith::rt {

using Regions = std::vector<Ints>;

namespace regions {

inline constexpr int64_t kAssign = 0, kAdd = 1;
inline constexpr size_t kSubscriptLength = 4;

// Returns false under a trace or a function transform, which need functional ops.
inline bool can_mutate(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrapperKeys({c10::DispatchKey::FuncTorchGradWrapper,
                                              c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Batched,
                                              c10::DispatchKey::Functionalize, c10::DispatchKey::Python});
  return !c10::impl::dispatch_mode_enabled() && (tensor.key_set() & kWrapperKeys).empty();
}

// Returns the indices of the writes that have an effect.
inline std::vector<size_t> list_writes(const Tensors& values, const Regions& regions) {
  std::vector<size_t> indices;
  for (size_t i = 0; i < regions.size(); ++i) {
    if (!regions[i].empty() && (values.at(i).defined() || regions[i][0] == kAssign)) indices.push_back(i);
  }
  return indices;
}

// Returns `dim` if there are `indices` and each of those regions is one `select` of `dim`.
inline std::optional<int64_t> find_step_dim(const Regions& regions, const std::vector<size_t>& indices) {
  for (size_t i : indices) {
    const Ints& region = regions[i];
    if (region.size() != 1 + kSubscriptLength || region[4] != 0 || region[1] != regions[indices[0]][1]) return {};
  }
  return indices.empty() ? std::nullopt : std::optional(to_concrete(regions[indices[0]][1]));
}

// Broadcasts `value` as `tensor[...] = value` does, which drops leading ones.
inline Tensor expand_value(Tensor value, c10::SymIntArrayRef shape) {
  while (value.dim() > std::ssize(shape) && value.sym_size(0) == 1) value = value.select(0, 0);
  return value.sym_sizes().equals(shape) ? value : value.expand_symint(shape);
}

inline Tensor make_zeros(c10::SymIntArrayRef shape, at::ScalarType dtype, const Tensor& reference) {
  return at::zeros_symint(shape, at::TensorOptions(dtype).device(reference.device()));
}

// Updates `steps`, the slices of a tensor like `reference` along `dim`, and stacks them.
inline Tensor write_steps(Tensors steps, const Tensor& reference, int64_t dim, const Tensors& values,
                          const Regions& regions, const std::vector<size_t>& indices) {
  Ints sizes = shape(reference);
  sizes.erase(sizes.begin() + normalize_index(dim, sizes.size()));
  for (size_t i : indices) {
    Tensor& step = steps[normalize_index(regions[i][2], steps.size())];
    const Tensor value = values[i].defined() ? expand_value(values[i], sizes) : Tensor();
    step = regions[i][0] == kAdd && step.defined() ? step + value : value;
  }
  Tensor zeros;
  for (Tensor& step : steps) {
    if (step.defined()) continue;
    if (!zeros.defined()) zeros = make_zeros(sizes, reference.scalar_type(), reference);
    step = zeros;
  }
  return at::stack(steps, dim);
}

inline Tensor view_subscript(const Tensor& tensor, const Int* subscript) {
  const int64_t dim = to_concrete(subscript[0]);
  return subscript[3] == 0 ? tensor.select_symint(dim, subscript[1])
                           : tensor.slice_symint(dim, subscript[1], subscript[2], subscript[3]);
}

inline Tensor view_region(Tensor tensor, const Ints& region) {
  for (size_t i = 1; i < region.size(); i += kSubscriptLength) tensor = view_subscript(tensor, &region[i]);
  return tensor;
}

inline Tensor scatter_region(const Tensor& tensor, Tensor value, const Ints& region, size_t offset = 1) {
  if (offset == region.size()) return value;
  const Int* subscript = &region[offset];
  const size_t next_offset = offset + kSubscriptLength;
  if (next_offset < region.size()) value = scatter_region(view_subscript(tensor, subscript), value, region, next_offset);
  const int64_t dim = to_concrete(subscript[0]);
  if (subscript[3] == 0) return tensor.select_scatter_symint(value, dim, subscript[1]);
  // The batching rule of `slice_scatter` needs bounds that are in range.
  const Int size = tensor.sym_size(dim), start = clamp_slice_bound(subscript[1], size);
  return tensor.slice_scatter_symint(value, dim, start, clamp_slice_bound(subscript[2], size).max(start), subscript[3]);
}

// Writes to `buffer`, which the caller owns, in place where that is possible.
inline Tensor write_region(const Tensor& buffer, Tensor value, const Ints& region) {
  const Tensor view = view_region(buffer, region);
  value = expand_value(value.defined() ? value : view.new_zeros({}), view.sym_sizes());
  const bool is_add = region[0] == kAdd;
  if (!can_mutate(buffer) || !can_mutate(value)) return scatter_region(buffer, is_add ? view + value : value, region);
  is_add ? view.add_(value) : view.copy_(value);
  return buffer;
}

}  // namespace regions

inline Tensors unbind(const Tensor& tensor, const Int& dim) { return tensor.unbind(to_concrete(dim)); }

// Returns the regions that select `count` consecutive indices of `dim`.
inline Regions make_step_regions(const Int& mode, const Int& dim, const Int& start, const Int& count) {
  return map([&](const Int& index) { return Ints{mode, dim, index, 0, 0}; }, range(start, start + count, 1));
}

// Adds `term` to `total`, which is undefined or an earlier result of this function.
inline Tensor accumulate_in_place(const Tensor& total, const Tensor& term) {
  if (!term.defined()) return total;
  if (!total.defined()) return regions::can_mutate(term) ? term.clone() : term;
  const bool is_compatible = total.dtype() == term.dtype() && regions::can_mutate(total) && regions::can_mutate(term);
  return is_compatible ? total.add_(term) : total + term;
}

// Returns a copy of `tensor` with each of `values` written to its region in turn.
inline Tensor write_regions(const Tensor& tensor, const Tensors& values, const Regions& targets) {
  const auto indices = regions::list_writes(values, targets);
  if (indices.empty()) return tensor;
  if (const auto dim = regions::find_step_dim(targets, indices); dim && indices.size() > 1) {
    return regions::write_steps(tensor.unbind(*dim), tensor, *dim, values, targets, indices);
  }
  Tensor buffer = tensor.clone();
  for (size_t i : indices) buffer = regions::write_region(buffer, values[i], targets[i]);
  return buffer;
}

// Applies `write_regions` to zeros like `reference`, which may have only metadata.
inline Tensor sum_regions(const Tensors& values, const Tensor& reference, const Regions& targets) {
  const auto indices = regions::list_writes(values, targets);
  if (const auto dim = regions::find_step_dim(targets, indices)) {
    Tensors steps(to_concrete(reference.sym_size(*dim)));
    return regions::write_steps(std::move(steps), reference, *dim, values, targets, indices);
  }
  at::ScalarType dtype = reference.scalar_type();
  for (const Tensor& value : values) {
    if (value.defined()) dtype = at::promoteTypes(dtype, value.scalar_type());
  }
  Tensor buffer = regions::make_zeros(reference.sym_sizes(), dtype, reference);
  for (size_t i : indices) buffer = regions::write_region(buffer, values[i], targets[i]);
  return buffer;
}

// Returns the gradient of each value of `write_regions`, from that of its result.
inline Tensors read_regions(Tensor grad, const Regions& targets) {
  Tensors grads(targets.size());
  std::vector<size_t> indices;
  for (size_t i = targets.size(); i-- > 0;) {
    if (!targets[i].empty()) indices.push_back(i);
  }
  const auto is_assignment = [&](size_t i) { return targets[i][0] == regions::kAssign; };
  if (const auto dim = regions::find_step_dim(targets, indices)) {
    Tensors steps = grad.unbind(*dim);
    for (size_t i : indices) {
      // A step that a loop reads only conditionally may be out of range.
      if (targets[i][2] < -std::ssize(steps) || targets[i][2] >= std::ssize(steps)) continue;
      Tensor& step = steps[normalize_index(targets[i][2], steps.size())];
      grads[i] = step;
      if (is_assignment(i)) step = Tensor();
    }
    return grads;
  }
  // An assignment hides the elements of its region from the writes before it.
  const bool has_hidden_elements = !indices.empty() && std::any_of(indices.begin(), indices.end() - 1, is_assignment);
  if (has_hidden_elements) grad = grad.clone();
  for (size_t i : indices) {
    const Tensor view = regions::view_region(grad, targets[i]);
    grads[i] = has_hidden_elements ? view.clone() : view;
    if (has_hidden_elements && is_assignment(i)) grad = regions::write_region(grad, Tensor(), targets[i]);
  }
  return grads;
}

}  // namespace gradsmith::rt
