# New tensors, copies and casts.

- op: zeros
  args: (int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.zeros}
  traits: discrete

- op: ones
  args: (int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.ones}
  traits: discrete

- op: full
  args: (int[] size, Scalar fill_value, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.full}
  traits: discrete

- op: empty_memory_format
  args: (int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.empty.memory_format}
  traits: discrete

- op: scalar_tensor
  args: (Scalar s, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.scalar_tensor}
  traits: discrete

- op: arange
  args: (Scalar end, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.arange}
  traits: discrete

- op: arange_start
  args: (Scalar start, Scalar end, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.arange.start}
  traits: discrete

- op: arange_start_step
  args: (Scalar start, Scalar end, Scalar step = 1, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.arange.start_step}
  traits: discrete

- op: new_zeros
  args: (Tensor x, int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.new_zeros}
  traits: discrete

- op: new_ones
  args: (Tensor x, int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.new_ones}
  traits: discrete

- op: new_full
  args: (Tensor x, int[] size, Scalar fill_value, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.new_full}
  traits: discrete

- op: new_empty
  args: (Tensor x, int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.new_empty}
  traits: discrete

- op: empty_like
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.empty_like}
  traits: discrete

- op: detach
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.detach}
  traits: discrete

- op: rand
  args: (int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.rand}
  traits: discrete, random

- op: randn
  args: (int[] size, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.randn}
  traits: discrete, random

- op: rand_like
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.rand_like}
  traits: discrete, random

- op: randn_like
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.randn_like}
  traits: discrete, random

- op: bernoulli_p
  args: (Tensor x, float p, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.bernoulli.p}
  traits: discrete, random

# These helpers read only the metadata of `x`, so the backward does not save it.
- helper: zeros_like
  args: (Tensor x, *, ScalarType? dtype = None)
  output: Tensor(out)
  composite: out = full_like(x, 0, dtype=dtype)

- helper: ones_like
  args: (Tensor x, *, ScalarType? dtype = None)
  output: Tensor(out)
  composite: out = full_like(x, 1, dtype=dtype)

- helper: full_like
  args: (Tensor x, Scalar fill_value, *, ScalarType? dtype = None)
  output: Tensor(out)
  composite: out = full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=x.device)

- op: zeros_like
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.zeros_like}
  traits: discrete

- op: ones_like
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.ones_like}
  traits: discrete

- op: full_like
  args: (Tensor x, Scalar fill_value, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.full_like}
  traits: discrete

- op: clone
  args: (Tensor x, *, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten.clone}
  traits: pointwise
  backward: clone_grad

- backward_op: clone_grad
  complex: true
  composite: x_grad = out_grad

- op: alias
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.alias}
  traits: pointwise
  backward: clone_grad

- op: lift_fresh_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.lift_fresh_copy}
  traits: pointwise
  backward: clone_grad

- op: _to_copy
  args: (Tensor x, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None, bool non_blocking = False, MemoryFormat? memory_format = None)
  output: Tensor(out)
  kernel: {func: aten._to_copy}
  backward: _to_copy_grad

- backward_op: _to_copy_grad
  complex: true
  composite: x_grad = out_grad

- helper: to
  args: (Tensor x, ScalarType dtype)
  output: Tensor(out)
  composite: out = cast(x, dtype)

- helper: type_as
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = cast(x, other.dtype)

- helper: contiguous
  args: (Tensor x)
  output: Tensor(out)
  composite: out = clone(x, memory_format=contiguous_format)

- op: copy
  args: (Tensor x, Tensor src, bool non_blocking = False)
  output: Tensor(out)
  kernel: {func: aten.copy}
  backward: copy_grad

- backward_op: copy_grad
  complex: true
  composite: |
    src_grad = out_grad
    x_grad = None

- op: fill_scalar
  args: (Tensor x, Scalar value)
  output: Tensor(out)
  kernel: {func: aten.fill.Scalar}
  backward: fill_scalar_grad

- backward_op: fill_scalar_grad
  complex: true
  composite: x_grad = None

- op: fill_tensor
  args: (Tensor x, Tensor value)
  output: Tensor(out)
  kernel: {func: aten.fill.Tensor}
  verify: {value: {shape: []}}
  backward: fill_tensor_grad

- backward_op: fill_tensor_grad
  complex: true
  composite: |
    value_grad = out_grad
    x_grad = None

- op: eye
  args: (int n, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.eye}
  traits: discrete

- op: eye_m
  args: (int n, int m, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.eye.m}
  traits: discrete

- op: linspace
  args: (Scalar start, Scalar end, int steps, *, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.linspace}
  traits: discrete

- op: zero
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.zero}
  backward: zero_grad

- backward_op: zero_grad
  complex: true
  composite: x_grad = None

- op: _lazy_clone
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._lazy_clone}
  composite: out = clone(x)
  backward: clone_grad

# The indices along `dim` of `x`, in a shape that broadcasts against `x`.
- helper: make_indices_along
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = reshape(arange(x.shape[dim], device=x.device), [x.shape[dim]] + [1] * (x.ndim - 1 - dim % x.ndim))

# A boolean mask of the diagonal of the last two dimensions of `x`.
- helper: make_diagonal_mask
  args: (Tensor x)
  output: Tensor(out)
  composite: out = make_indices_along(x, -2) == make_indices_along(x, -1)

- helper: one_hot
  args: (Tensor x, int num_classes)
  output: Tensor(out)
  composite: out = (x[..., None] == arange(num_classes, device=x.device)).long()
