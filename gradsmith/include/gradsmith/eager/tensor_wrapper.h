// Saves one forward input or output for the backward. Mirrors eager/tensor_wrapper.py.
#pragma once

#include <gradsmith/types.h>
#include <torch/csrc/autograd/saved_variable.h>

// torch 2.11 declares `Node` in function.h, and holds it in a `std::shared_ptr`.
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

namespace gradsmith {

using NodePointer = decltype(torch::autograd::Edge::function);

template <typename Node, typename Pointer = NodePointer, typename... Arguments>
auto make_node(const Arguments&... arguments) {
  if constexpr (kIs<Pointer, std::shared_ptr>) {
    // `deleteNode` frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(arguments...), [](Node* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(arguments...);
  }
}

class TensorWrapper {
 public:
  // `value` is a tensor, a list of tensors, or a constant. With `no_need_buffer`, only metadata is saved.
  TensorWrapper(const IValue& value, bool no_need_buffer, bool is_output)
      : is_list_(is_tensor_list(value)) {
    if (!is_list_ && !value.isTensor()) {
      constant_ = value;
      return;
    }
    Tensors tensors = get_tensors(value);
    for (Tensor& tensor : tensors) {
      if (!no_need_buffer) {
        saved_.emplace_back(tensor, is_output);
      } else if (tensor.defined()) {
        tensor = make_metadata_tensor(tensor, tensor.scalar_type());
      }
    }
    if (saved_.empty()) constant_ = pack_tensors(tensors);
  }

  // `owner` becomes the `grad_fn` of a saved output. Storing it here would create a reference cycle.
  IValue recover(const NodePointer& owner, std::string_view op, std::string_view name) const {
    if (saved_.empty()) return constant_;
    Tensors tensors;
    for (const auto& saved : saved_) {
      try {
        tensors.push_back(saved.unpack(owner));
      } catch (const c10::Error& error) {
        TORCH_CHECK(error.msg().find("inplace operation") == std::string::npos, "`", name, "` of ", op,
                    " is needed for the gradient, but was modified by an inplace operation after the call.");
        throw;
      }
    }
    return pack_tensors(tensors);
  }

  IValue pack_tensors(const Tensors& tensors) const { return is_list_ ? box(tensors) : box(tensors[0]); }

  void release() {
    for (auto& saved : saved_) saved.reset_data();
  }

  const IValue& get_constant() const { return constant_; }
  auto& get_saved_variables() { return saved_; }
  const auto& get_saved_variables() const { return saved_; }

 private:
  bool is_list_;
  IValue constant_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace gradsmith
