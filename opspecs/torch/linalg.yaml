# torch.linalg, and the matrix functions of `torch`.

- helper: torch_inner
  args: (Tensor input, Tensor other)
  composite: out = input * other if input.ndim == 0 or other.ndim == 0 else torch.tensordot(input, other, [-1], [-1])

- helper: torch_tensordot
  args: (Tensor a, Tensor b, int[] dims_self, int[] dims_other)
  composite: |
    a_dims, b_dims = [dim % a.ndim for dim in dims_self], [dim % b.ndim for dim in dims_other]
    a_free, b_free = [dim for dim in range(a.ndim) if dim not in a_dims], [dim for dim in range(b.ndim) if dim not in b_dims]
    a_shape, b_shape = [a.shape[dim] for dim in a_free], [b.shape[dim] for dim in b_free]
    contracted = broadcast_shapes([a.shape[dim] for dim in a_dims], [b.shape[dim] for dim in b_dims])
    left = reshape(expand(permute(a, a_free + a_dims), a_shape + contracted), [prod(a_shape), prod(contracted)])
    right = reshape(expand(permute(b, b_free + b_dims), b_shape + contracted), [prod(b_shape), prod(contracted)])
    out = reshape(left @ t(right), a_shape + b_shape)

- helper: torch_tensordot
  args: (Tensor a, Tensor b, int dims = 2)
  composite: out = torch.tensordot(a, b, range(-dims, 0), range(dims))

- helper: torch_kron
  args: (Tensor input, Tensor other)
  composite: |
    rank = max(input.ndim, other.ndim)
    left_shape, right_shape = [1] * (rank - input.ndim) + input.shape, [1] * (rank - other.ndim) + other.shape
    left = reshape(input, [size if side == 0 else 1 for size in left_shape for side in range(2)])
    right = reshape(other, [size if side == 1 else 1 for size in right_shape for side in range(2)])
    out = reshape(left * right, [left_size * right_size for left_size, right_size in zip(left_shape, right_shape)])

- helper: torch_cross
  args: (Tensor input, Tensor other, int? dim = None)
  composite: out = linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)

- helper: linalg_vecdot
  args: (Tensor x, Tensor y, *, int dim = -1)
  composite: out = sum(conj(x) * y, [dim])

- helper: linalg_vander
  args: (Tensor x, *, int? N = None)
  composite: |
    points = torch.atleast_1d(x)[..., None]
    column_count = points.shape[-2] if N is None else N
    out = cat([ones_like(points), cumprod(expand(points, points.shape[:-1] + [max(column_count - 1, 0)]), -1)], -1)[..., :column_count]

- helper: torch_vander
  args: (Tensor x, int? N = None, bool increasing = False)
  composite: out = torch.linalg.vander(x, N=N) if increasing else flip(torch.linalg.vander(x, N=N), [-1])

- helper: linalg_matrix_norm
  args: (Tensor input, str ord = "fro", int[] dim = [-2, -1], bool keepdim = False, *, ScalarType? dtype = None)
  composite: out = torch.linalg.norm(input, ord, dim, keepdim, dtype=dtype)

- helper: linalg_matrix_norm
  args: (Tensor input, float ord, int[] dim = [-2, -1], bool keepdim = False, *, ScalarType? dtype = None)
  composite: out = torch.linalg.norm(input, ord, dim, keepdim, dtype=dtype)

- helper: linalg_svd
  args: (Tensor A, bool full_matrices = True, *, str? driver = None)
  output: Tensor(U), Tensor(S), Tensor(Vh)
  composite: U, S, Vh = _linalg_svd(A, full_matrices, True, driver=driver)

- helper: linalg_svdvals
  args: (Tensor A, *, str? driver = None)
  composite: out = _linalg_svd(A, False, True, driver=driver)[1]

- helper: torch_svd
  args: (Tensor input, bool some = True, bool compute_uv = True)
  output: Tensor(U), Tensor(S), Tensor(V)
  composite: |
    if compute_uv:
        U, S, Vh = _linalg_svd(input, not some)
        V = mH(Vh)
    else:
        S = torch.linalg.svdvals(input)
        U, V = new_zeros(input, input.shape[:-1] + input.shape[-2:-1]), new_zeros(input, input.shape[:-2] + input.shape[-1:] * 2)

- helper: linalg_eigh
  args: (Tensor input, str UPLO = "L")
  output: Tensor(eigenvalues), Tensor(eigenvectors)
  composite: eigenvalues, eigenvectors = _linalg_eigh(input, UPLO)

- helper: linalg_eigvalsh
  args: (Tensor input, str UPLO = "L")
  composite: out = _linalg_eigh(input, UPLO)[0]

- helper: linalg_eigvals
  args: (Tensor input)
  composite: out = linalg_eig(input)[0]

- helper: linalg_slogdet
  args: (Tensor A)
  output: Tensor(sign), Tensor(logabsdet)
  composite: sign, logabsdet, _, _ = _linalg_slogdet(A)

- helper: torch_slogdet
  args: (Tensor input)
  output: Tensor(sign), Tensor(logabsdet)
  composite: sign, logabsdet = torch.linalg.slogdet(input)

- helper: torch_logdet
  args: (Tensor input)
  composite: |
    determinant_sign, logabsdet = torch.linalg.slogdet(input)
    out = log(determinant_sign) + logabsdet if is_complex(input) else where(determinant_sign == -1, nan, logabsdet)

- helper: linalg_lu_factor
  args: (Tensor A, *, bool pivot = True)
  output: Tensor(LU), Tensor(pivots)
  composite: LU, pivots, _ = linalg_lu_factor_ex(A, pivot=pivot, check_errors=True)

- helper: torch_lu_solve
  args: (Tensor input, Tensor LU_data, Tensor LU_pivots)
  composite: out = linalg_lu_solve(LU_data, LU_pivots, input)

- helper: linalg_solve_ex
  args: (Tensor A, Tensor B, *, bool left = True, bool check_errors = False)
  output: Tensor(result), Tensor(info)
  composite: result, _, _, info = _linalg_solve_ex(A, B, left=left, check_errors=check_errors)

- helper: linalg_pinv
  args: (Tensor input, *, float? atol = None, float? rtol = None, bool hermitian = False)
  composite: |
    absolute = None if atol is None else new_full(input, [], atol, dtype=float64)
    relative = None if rtol is None else new_full(input, [], rtol, dtype=float64)
    out = linalg_pinv(input, atol=absolute, rtol=relative, hermitian=hermitian)

- helper: linalg_pinv
  args: (Tensor input, float rcond, bool hermitian = False)
  composite: out = torch.linalg.pinv(input, atol=0.0, rtol=rcond, hermitian=hermitian)

- helper: torch_pinverse
  args: (Tensor input, float rcond = 1e-15)
  composite: out = torch.linalg.pinv(input, atol=0.0, rtol=rcond)

- helper: linalg_matrix_rank
  args: (Tensor input, *, float? atol = None, float? rtol = None, bool hermitian = False)
  composite: |
    values = abs(torch.linalg.eigvalsh(detach(input))) if hermitian else torch.linalg.svdvals(detach(input))
    absolute = 0.0 if atol is None else atol
    relative = rtol if rtol is not None else 0.0 if absolute > 0 else finfo(values.dtype).eps * max(input.shape[-2:])
    out = sum(values > clamp_min(amax(constant_pad_nd(values, [0, 1]), [-1], True) * relative, absolute), [-1])

- helper: linalg_cond
  args: (Tensor input, float? p = None)
  composite: |
    if p is None or abs(p) == 2:
        values = torch.linalg.svdvals(input)
        out = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        out = nan_to_num(torch.linalg.matrix_norm(input, p) * torch.linalg.matrix_norm(linalg_inv_ex(input)[0], p), inf, inf, -inf)

- helper: linalg_cond
  args: (Tensor input, str p)
  composite: out = nan_to_num(torch.linalg.matrix_norm(input, p) * torch.linalg.matrix_norm(linalg_inv_ex(input)[0], p), inf, inf, -inf)

- helper: linalg_tensorinv
  args: (Tensor input, int ind = 2)
  composite: |
    size = prod(input.shape[ind:])
    out = reshape(torch.linalg.inv(reshape(input, [size, size])), input.shape[ind:] + input.shape[:ind])

- helper: linalg_tensorsolve
  args: (Tensor input, Tensor other, int[]? dims = None)
  composite: |
    system = input if dims is None else torch.movedim(input, dims, range(-len(dims), 0))
    out = reshape(torch.linalg.solve(reshape(system, [other.numel(), other.numel()]), torch.ravel(other)), system.shape[other.ndim :])

- helper: linalg_matrix_power
  args: (Tensor input, int n)
  composite: |
    base = torch.linalg.inv(input) if n < 0 else input
    out = expand(eye(input.shape[-1], dtype=input.dtype, device=input.device), input.shape) if n == 0 else base
    for _ in range(abs(n) - 1):
        out = out @ base

- helper: linalg_multi_dot
  args: (Tensor[] tensors)
  composite: |
    out = tensors[0]
    for factor in tensors[1:]:
        out = out @ factor
