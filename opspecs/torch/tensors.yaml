# Functions of `torch` and `torch.linalg`, and methods of `Tensor`, that are not an ATen op of
# opspecs/aten/ under the same signature. `MODULE_NAME` defines `MODULE.NAME`.

- helper: torch_softmax
  args: (Tensor input, int dim, ScalarType? dtype = None)
  composite: out = softmax(input if dtype is None else cast(input, dtype), dim)

- helper: torch_log_softmax
  args: (Tensor input, int dim, ScalarType? dtype = None)
  composite: out = log_softmax(input if dtype is None else cast(input, dtype), dim)

- helper: torch_var
  args: (Tensor input, bool unbiased)
  composite: out = var(input, None, unbiased)

- helper: torch_std
  args: (Tensor input, bool unbiased)
  composite: out = std(input, None, unbiased)

- helper: torch_dropout
  args: (Tensor input, float p, bool train)
  composite: out = dropout(input, p, train and p != 0)

- helper: torch_rms_norm
  args: (Tensor input, int[] normalized_shape, Tensor? weight = None, float? eps = None)
  composite: |
    widened = widen(input)
    epsilon = finfo(widen(input.dtype)).eps if eps is None else eps
    normalized = widened * rsqrt(mean(widened * widened, range(-len(normalized_shape), 0), True) + epsilon)
    out = cast(normalized if weight is None else normalized * weight, input.dtype)

# The statistics are recomputed, so that they have gradients of every order.
- helper: torch_native_group_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW, int group, float eps)
  output: Tensor(out), Tensor(mean), Tensor(rstd)
  composite: |
    out = native_group_norm(input, weight, bias, N, C, HxW, group, eps)[0]
    mean, rstd = compute_moments(reshape(input, [N, group, C // group * HxW]), [2], eps)
    mean, rstd = mean[..., 0], rstd[..., 0]

- helper: shared_normalize_clamped
  args: (Tensor input, int dim, float eps)
  composite: |
    # PyTorch clamps the value of the norm, and keeps the gradient of the unclamped norm.
    length = linalg_vector_norm(input, 2, [dim], True)
    out = input / (length + detach(clamp_min(length, eps) - length))

- helper: torch_cosine_similarity
  args: (Tensor x1, Tensor x2, int dim = 1, float eps = 1e-8)
  composite: |
    shape = broadcast_shapes(x1.shape, x2.shape)
    out = sum(shared.normalize_clamped(expand(x1, shape), dim, eps) * shared.normalize_clamped(expand(x2, shape), dim, eps), [dim])

- helper: torch_diff
  args: (Tensor input, int n = 1, int dim = -1, Tensor? prepend = None, Tensor? append = None)
  composite: |
    if n != 1:
        unsupported("pass n=1, and call diff once for each order")
    joined = input if prepend is None else cat([prepend, input], dim)
    joined = joined if append is None else cat([joined, append], dim)
    out = slice(joined, dim, 1) - slice(joined, dim, 0, -1)

- helper: torch_take_along_dim
  args: (Tensor input, Tensor indices, int? dim = None)
  composite: |
    if dim is None:
        out = take(input, flatten(indices))
    else:
        axis = dim % input.ndim
        shape = broadcast_shapes(kept_shape(input, [axis]), kept_shape(indices, [axis]))
        source = expand(input, [*shape[:axis], -1, *shape[axis + 1 :]])
        index = expand(indices, [*shape[:axis], -1, *shape[axis + 1 :]])
        out = gather(source, axis, where(index < 0, index + input.shape[axis], index))

- helper: torch_split
  args: (Tensor tensor, int split_size_or_sections, int dim = 0)
  output: Tensor[](out)
  composite: out = split(tensor, split_size_or_sections, dim)

- helper: torch_split
  args: (Tensor tensor, int[] split_size_or_sections, int dim = 0)
  output: Tensor[](out)
  composite: out = split(tensor, split_size_or_sections, dim)

- helper: Tensor_split
  args: (Tensor input, int split_size, int dim = 0)
  output: Tensor[](out)
  composite: out = split(input, split_size, dim)

- helper: Tensor_split
  args: (Tensor input, int[] split_size, int dim = 0)
  output: Tensor[](out)
  composite: out = split(input, split_size, dim)

- helper: torch_norm
  args: (Tensor input, Scalar? p = None, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  composite: out = linalg_vector_norm(input, 2 if p is None else p, dim, keepdim, dtype=dtype)

- helper: torch_norm
  args: (Tensor input, str p, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  composite: out = torch.linalg.norm(input, p, dim, keepdim, dtype=dtype)

- helper: linalg_norm
  args: (Tensor input, str ord, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  composite: |
    if ord not in ["fro", "nuc"]:
        unsupported("pass 'fro', 'nuc' or a number as the order of the norm")
    if ord == "fro":
        out = linalg_vector_norm(input, 2, dim, keepdim, dtype=dtype)
    else:
        dims = [0, 1] if dim is None else dim
        total = sum(torch.linalg.svdvals(torch.movedim(input if dtype is None else cast(input, dtype), dims, [-2, -1])), [-1])
        out = reshape(total, kept_shape(input, dims)) if keepdim else total

- helper: linalg_norm
  args: (Tensor input, float? ord = None, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  composite: |
    dims = range(input.ndim) if dim is None else dim
    if ord is None:
        out = linalg_vector_norm(input, 2, dim, keepdim, dtype=dtype)
    elif len(dims) != 2:
        out = linalg_vector_norm(input, ord, dim, keepdim, dtype=dtype)
    else:
        axes = [d % input.ndim for d in dims]
        matrices = permute(input if dtype is None else cast(input, dtype), [d for d in range(input.ndim) if d not in axes] + axes)
        if abs(ord) == 2:
            candidates = _linalg_svd(matrices)[1]
        elif abs(ord) == 1 or abs(ord) == inf:
            candidates = sum(abs(matrices), [-2 if abs(ord) == 1 else -1])
        else:
            unsupported("pass 1, 2, inf or one of their negatives as the order of a matrix norm")
        extremum = amax(candidates, [-1]) if ord > 0 else amin(candidates, [-1])
        out = reshape(extremum, kept_shape(input, dims)) if keepdim else extremum

- helper: linalg_diagonal
  args: (Tensor A, *, int offset = 0, int dim1 = -2, int dim2 = -1)
  composite: out = diagonal(A, offset, dim1, dim2)

- helper: linalg_cholesky
  args: (Tensor input, *, bool upper = False)
  composite: out = cholesky(input, upper)

# PyTorch 2.16 removed this function. The helper keeps its last semantics.
- helper: torch_cholesky
  args: (Tensor input, bool upper = False)
  composite: out = cholesky(input, upper)

- helper: linalg_inv
  args: (Tensor A)
  composite: out = linalg_inv_ex(A, check_errors=True)[0]

- helper: torch_inverse
  args: (Tensor input)
  composite: out = torch.linalg.inv(input)

- helper: linalg_det
  args: (Tensor A)
  composite: out = _linalg_det(A)[0]

- helper: linalg_solve
  args: (Tensor A, Tensor B, *, bool left = True)
  composite: out = _linalg_solve_ex(A, B, left=left, check_errors=True)[0]

- helper: Tensor_size
  args: (Tensor input, int dim)
  output: int(out)
  composite: out = input.shape[dim]

- helper: Tensor_to
  args: (Tensor input, Tensor other)
  composite: out = _to_copy(input, dtype=other.dtype, device=other.device)

- helper: Tensor_polygamma
  args: (Tensor input, int n)
  composite: out = polygamma(n, input)

- helper: Tensor_where
  args: (Tensor input, Tensor condition, Tensor other)
  composite: out = where(condition, input, other)

- helper: Tensor_where
  args: (Tensor input, Tensor condition, Scalar other)
  composite: out = where(condition, input, other)
