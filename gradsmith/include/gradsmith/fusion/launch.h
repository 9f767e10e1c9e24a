// The arguments of a kernel launch. rows.cpp implements `launch`.
#pragma once

#include <gradsmith/operator.h>

namespace gradsmith::fusion {

enum class Format : uint8_t {
  kComputeType,  // The element type `T` that the kernel computes in.
  kBFloat16,
  kHalf,
  kRunningSum,  // Like kComputeType, but a store accumulates.
};

// Whether an input has the same values in consecutive rows.
enum class RowReuse : uint8_t {
  kNone,
  kFirstUse,  // The following rows may repeat this one.
  kRepeated,  // This row repeats the previous one.
};

// One row of a tensor. A full `Lanes` may be loaded or stored at any of its elements.
struct RowMemory {
  mutable void* data = nullptr;  // Mutable for the same reason as in `Lanes`.
  int64_t width = 0;
  Format format = Format::kComputeType;
  RowReuse reuse = RowReuse::kNone;
};

// Memory that a later row accesses. Loops prefetch it to overlap its latency with their computation.
struct PrefetchStream {
  uintptr_t address;
  int64_t element_size;
};

// The argument of a generated row function.
template <typename T>
struct RowState {
  const RowMemory* inputs;  // An input that no enabled output uses has arbitrary values.
  const double* scalars;
  const RowMemory* outputs;  // A disabled output has width 0.
  int64_t width;
  T* scratch = nullptr;  // Null in the dry run, which checks widths and sets `scratch_size` and `loop_count`.
  const PrefetchStream* prefetch_streams = nullptr;
  int64_t unassigned_stream_count = 0, streams_per_loop = 0;
  int64_t scratch_size = 0, loop_count = 0;
  bool is_transposed = false;  // Each lane of a vector belongs to another row: see narrow_rows.h.
};

enum Flags : unsigned {
  kFloats = 0,
  kMask = 1,        // The input must be boolean.
  kAnyNumbers = 2,  // The input may also be integral or boolean.
  kPerRow = 4,      // The operand has one value per row.
  kGradient = 8,    // An input depends on an output gradient; an output is summed to its shape.
};

enum class Layout {
  kElementwise,  // Rows may be coalesced and tiled.
  kRows,         // All rows have one width, to which a single column broadcasts.
  kSlices,       // Operands may have different widths.
};

template <typename T>
using RowFunction = void (*)(RowState<T>&);

struct Program {
  RowFunction<float> float_function;
  RowFunction<double> double_function;
  Layout layout;
};

struct Input {
  Tensor tensor;
  unsigned flags = kFloats;
};

struct Output {
  Ints shape;
  // float16 or bfloat16. Any other value selects the compute dtype.
  at::ScalarType dtype = at::kFloat;
  unsigned flags = kFloats;
  bool is_enabled = true;
  int duplicate_of = -1;  // The index of an earlier output with the same values, or -1.
};

// The conditions under which the kernel is correct.
struct Preconditions {
  Ints row_widths = {};  // Each must equal the width of the launch. A negative one is ignored.
  std::vector<at::ScalarType> compute_dtypes = {};  // Each must equal the compute dtype of the launch.
  std::vector<bool> shape_conditions = {};  // Each must be true.
};

// Makes the caller of fused code run the composite instead.
template <typename Result = void>
[[noreturn]] Result decline() { throw KernelPreconditionError(); }

// Returns one tensor per output. Throws `KernelPreconditionError` if the kernel does not support the arguments.
Tensors launch(const Program& program, c10::ArrayRef<Input> inputs, c10::ArrayRef<double> scalars,
               c10::ArrayRef<Output> outputs, const Preconditions& preconditions = {});

}  // namespace gradsmith::fusion
