// Linked into every generated library: dispatcher registrations, and the functions that Python calls.
#include <gradsmith/eager/kernels.h>
#include <gradsmith/fusion/allocator.h>
#include <torch/library.h>

#include <unordered_map>

namespace gradsmith {
namespace {

auto& get_maker_table() {
  static std::unordered_map<std::string, MakerFactory> table;
  return table;
}

auto& get_operator_table() {
  static std::unordered_map<std::string, const Operator*> table;
  return table;
}

torch::Library& create_library_fragment(const std::string& qualified_name) {
  // Never destroyed, because at exit the dispatcher may be destroyed first.
  const std::string op_namespace = qualified_name.substr(0, qualified_name.find("::"));
  return *new torch::Library(torch::Library::FRAGMENT, op_namespace, std::nullopt, __FILE__, __LINE__);
}

template <typename Functor, typename Argument>
torch::CppFunction make_boxed_kernel(const Argument& argument) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(argument));
}

// Runs a maker. Its arguments are the forward's arguments, results and result gradients, `needs` and `composite`.
class MakerKernel final : public c10::OperatorKernel {
 public:
  explicit MakerKernel(std::pair<MakerFactory, size_t> maker) : factory_(maker.first), result_count_(maker.second) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, c10::Stack* stack) const {
    Values arguments = torch::jit::pop(*stack, handle.schema().arguments().size());
    const auto needs = arguments.end() - 2, grads = needs - result_count_, results = grads - result_count_;
    Call call{{arguments.begin(), results}, {results, grads}, {grads, needs}, unbox<decltype(Call::needs)>(*needs)};
    c10::List<c10::List<std::optional<Tensor>>> boxed_grads;
    for (const Tensors& tensors : factory_(std::move(call))->run(arguments.back().toBool())) {
      boxed_grads.push_back(rt::detail::convert<c10::List<std::optional<Tensor>>>(tensors));
    }
    stack->emplace_back(std::move(boxed_grads));
  }

 private:
  MakerFactory factory_;
  size_t result_count_;
};

// Applies the implicit conversions to `declared_type` that the dispatcher does not perform.
IValue convert_to_declared_type(IValue value, const c10::TypePtr& declared_type) {
  const auto optional = declared_type->cast<c10::OptionalType>();
  const c10::TypePtr type = optional ? optional->getElementType() : declared_type;
  if (type->kind() == c10::TypeKind::FloatType && value.isInt()) return unbox<double>(value);
  if (value.isTensorList() && *type == *c10::ListType::ofOptionalTensors()) {
    return rt::detail::convert<c10::List<std::optional<Tensor>>>(unbox<Tensors>(value));
  }
  return value;
}

// Libraries do not share symbols, so they find the process's allocator through the dispatcher. This
// operator returns the address of a `c10::Allocator`; change its version if that contract changes.
constexpr char kAllocatorOperator[] = "gradsmith_eager::get_output_allocator_v1";

void push_allocator_address(const c10::OperatorHandle&, c10::Stack* stack) {
  c10::Allocator* const allocator = &fusion::RecyclingAllocator::get_instance();
  stack->emplace_back(static_cast<int64_t>(reinterpret_cast<intptr_t>(allocator)));
}

// The first library to be loaded provides the allocator. The dynamic loader serializes this check.
[[maybe_unused]] const bool kProvidesAllocator = [] {
  if (c10::Dispatcher::singleton().findSchema({kAllocatorOperator, ""})) return false;
  create_library_fragment(kAllocatorOperator)
      .def(c10::str(kAllocatorOperator, "() -> int _0").c_str(),
           torch::dispatch(c10::DispatchKey::CPU, torch::CppFunction::makeFromBoxedFunction<push_allocator_address>()));
  return true;
}();

}  // namespace

c10::Allocator* fusion::get_shared_allocator() {
  static c10::Allocator* const allocator = [] {
    c10::Stack stack;
    const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(kAllocatorOperator, "");
    handle.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    return reinterpret_cast<c10::Allocator*>(stack.back().toInt());
  }();
  return allocator;
}

void add_maker(const char* op, MakerFactory factory) { get_maker_table()[op] = factory; }

void add_operator(const Operator& op) {
  get_operator_table()[op.name] = &op;
  torch::Library& library = create_library_fragment(op.name);
  // In a Python process, the package has already defined the schema, the fake kernel and the vmap rule.
  if (!c10::Dispatcher::singleton().findSchema({op.name, ""})) {
    library.def((std::string(op.name) + op.schema).c_str());
  }
  using c10::DispatchKey;
  library.impl(op.name,
               torch::dispatch(DispatchKey::CompositeExplicitAutograd, make_boxed_kernel<eager::ForwardKernel>(op)));
  if (op.node)
    library.impl(op.name, torch::dispatch(DispatchKey::Autograd, make_boxed_kernel<eager::AutogradKernel>(op)));
}

Values rt::call_boxed(const char* name, const char* overload, Values stack) {
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto& parameters = handle.schema().arguments();
  TORCH_CHECK(stack.size() <= parameters.size(), "too many arguments for ", handle.schema());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (index < stack.size()) {
      stack[index] = convert_to_declared_type(std::move(stack[index]), parameters[index].type());
    } else {
      TORCH_CHECK(parameters[index].default_value(), "too few arguments for ", handle.schema());
      stack.push_back(*parameters[index].default_value());
    }
  }
  handle.callBoxed(stack);
  return stack;
}

}  // namespace gradsmith

// Registers the maker of `op` as an operator with `schema`. Returns false if `op` has no maker.
extern "C" C10_EXPORT bool gradsmith_expose_maker(const char* op, const char* schema, size_t result_count) {
  using namespace gradsmith;
  const auto entry = get_maker_table().find(op);
  if (entry == get_maker_table().end()) return false;
  create_library_fragment(schema).def(schema, make_boxed_kernel<MakerKernel>(std::pair(entry->second, result_count)));
  return true;
}

// Makes `op` run its Triton kernels on tensors of the `c10::DeviceType` `device_type`. Returns false if it is unknown.
extern "C" C10_EXPORT bool gradsmith_enable_triton(const char* op, int device_type) {
  using namespace gradsmith;
  const auto entry = get_operator_table().find(op);
  if (entry == get_operator_table().end()) return false;
  // Never destroyed, because it holds tensors that Python created.
  entry->second->triton_launcher = new eager::TritonLauncher(op, static_cast<c10::DeviceType>(device_type));
  return true;
}

// Writes the numbers of launches, declines and errors to `counts[0]`, `counts[1]` and `counts[2]`.
extern "C" C10_EXPORT void gradsmith_read_kernel_counters(int64_t* counts) {
  const auto& [launches, declines, errors] = gradsmith::kernel_counters;
  counts[0] = launches, counts[1] = declines, counts[2] = errors;
}
