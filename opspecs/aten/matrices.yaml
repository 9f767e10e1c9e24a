# Matrix products.

- op: mm
  args: (Tensor x, Tensor mat2)
  output: Tensor(out)
  kernel: {func: aten.mm}
  backward: mm_grad

- backward_op: mm_grad
  complex: true
  composite: |
    x_grad = mm(out_grad, conj(t(mat2)))
    mat2_grad = compute_mat2_grad(out_grad, x, mat2)

# If `right` is a transposed weight, the gradient is transposed too, so that the parameter's
# gradient is contiguous.
- helper: compute_mat2_grad
  args: (Tensor grad, Tensor left, Tensor right)
  output: Tensor(out)
  composite: |
    if right.stride(0) == 1 and right.stride(1) != 1:
        out = t(mm(t(grad), conj(left)))
    else:
        out = mm(conj(t(left)), grad)

- op: addmm
  args: (Tensor x, Tensor mat1, Tensor mat2, *, Scalar beta = 1, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.addmm}
  backward: addmm_grad

- backward_op: addmm_grad
  complex: true
  composite: |
    x_grad = scale_by_conj(out_grad, beta)
    mat1_grad = scale_by_conj(mm(out_grad, conj(t(mat2))), alpha)
    mat2_grad = scale_by_conj(compute_mat2_grad(out_grad, mat1, mat2), alpha)

- op: bmm
  args: (Tensor x, Tensor mat2)
  output: Tensor(out)
  kernel: {func: aten.bmm}
  backward: bmm_grad

- backward_op: bmm_grad
  complex: true
  composite: |
    x_grad = bmm(out_grad, mat2.mH)
    mat2_grad = bmm(x.mH, out_grad)

- op: baddbmm
  args: (Tensor x, Tensor batch1, Tensor batch2, *, Scalar beta = 1, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.baddbmm}
  backward: baddbmm_grad

- backward_op: baddbmm_grad
  complex: true
  composite: |
    x_grad = scale_by_conj(out_grad, beta)
    batch1_grad = scale_by_conj(bmm(out_grad, batch2.mH), alpha)
    batch2_grad = scale_by_conj(bmm(batch1.mH, out_grad), alpha)

- op: matmul
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.matmul}
  backward: matmul_grad

- backward_op: matmul_grad
  complex: true
  composite: |
    # A vector is treated as a row matrix on the left, and as a column matrix on the right.
    left = x[None] if x.ndim == 1 else x
    right = other[:, None] if other.ndim == 1 else other
    grad = out_grad[..., None] if other.ndim == 1 else out_grad
    grad = grad[..., None, :] if x.ndim == 1 else grad
    x_grad = grad @ right.mH
    right_grad = left.mH @ grad
    other_grad = right_grad[..., 0] if other.ndim == 1 else right_grad

- helper: linear
  args: (Tensor input, Tensor weight, Tensor? bias = None)
  output: Tensor(out)
  composite: |
    product = input @ t(weight)
    out = product if bias is None else product + bias

- op: mv
  args: (Tensor x, Tensor vec)
  output: Tensor(out)
  kernel: {func: aten.mv}
  verify: {x: {shape: [rows, width]}, vec: {shape: [width]}}
  composite: out = mm(x, vec[:, None])[:, 0]
  backward: mv_grad

- backward_op: mv_grad
  complex: true
  composite: |
    x_grad = outer(out_grad, conj(vec))
    vec_grad = mv(x.mH, out_grad)

- op: addmv
  args: (Tensor x, Tensor mat, Tensor vec, *, Scalar beta = 1, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.addmv}
  verify: {x: {shape: [rows]}, mat: {shape: [rows, width]}, vec: {shape: [width]}}
  composite: out = addmm(expand(x, mat.shape[:1])[:, None], mat, vec[:, None], beta=beta, alpha=alpha)[:, 0]
  backward: addmv_grad

- backward_op: addmv_grad
  complex: true
  composite: |
    x_grad = scale_by_conj(out_grad, beta)
    mat_grad = outer(scale_by_conj(out_grad, alpha), conj(vec))
    vec_grad = mv(mat.mH, scale_by_conj(out_grad, alpha))

- op: addr
  args: (Tensor x, Tensor vec1, Tensor vec2, *, Scalar beta = 1, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.addr}
  verify: {x: {shape: [rows, width]}, vec1: {shape: [rows]}, vec2: {shape: [width]}}
  backward: addr_grad

- backward_op: addr_grad
  complex: true
  composite: |
    x_grad = scale_by_conj(out_grad, beta)
    vec1_grad = scale_by_conj(mv(out_grad, conj(vec2).to(out_grad.dtype)), alpha)
    vec2_grad = scale_by_conj(mv(t(out_grad), conj(vec1).to(out_grad.dtype)), alpha)

- op: addbmm
  args: (Tensor x, Tensor batch1, Tensor batch2, *, Scalar beta = 1, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.addbmm}
  verify: {x: {shape: [rows, columns]}, batch1: {shape: [batch, rows, width]}, batch2: {shape: [batch, width, columns]}}
  composite: out = addmm(x, flatten(transpose(batch1, 0, 1), 1), flatten(batch2, 0, 1), beta=beta, alpha=alpha)
  backward: addbmm_grad

- backward_op: addbmm_grad
  complex: true
  composite: |
    x_grad = scale_by_conj(out_grad, beta)
    batch1_grad = scale_by_conj(out_grad @ batch2.mH, alpha)
    batch2_grad = scale_by_conj(batch1.mH @ out_grad, alpha)

- op: dot
  args: (Tensor x, Tensor tensor)
  output: Tensor(out)
  kernel: {func: aten.dot}
  verify: {x: {shape: [width]}, tensor: {shape: [width]}}
  composite: out = sum(x * tensor, dtype=x.dtype)
  backward: dot_grad

- backward_op: dot_grad
  complex: true
  composite: |
    x_grad = out_grad * conj(tensor)
    tensor_grad = out_grad * conj(x)

- op: vdot
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.vdot}
  verify: {x: {shape: [width]}, other: {shape: [width]}}
  composite: out = dot(conj(x), other)
  backward: vdot_grad

- backward_op: vdot_grad
  complex: true
  composite: |
    x_grad = conj(out_grad) * other
    other_grad = out_grad * x

- helper: outer
  args: (Tensor x, Tensor vec2)
  output: Tensor(out)
  composite: out = x[:, None] * vec2

- op: linalg_cross
  args: (Tensor x, Tensor other, *, int dim = -1)
  output: Tensor(out)
  kernel: {func: aten.linalg_cross}
  verify: {x: {shape: [rows, 3]}, other: {shape: [rows, 3]}, dim: {values: [-1]}}
  backward: linalg_cross_grad

- backward_op: linalg_cross_grad
  complex: true
  composite: |
    x_grad = linalg_cross(conj(other), out_grad, dim=dim)
    other_grad = linalg_cross(out_grad, conj(x), dim=dim)

- op: _trilinear
  args: (Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, int[] sumdim, int unroll_dim = 1)
  output: Tensor(out)
  kernel: {func: aten._trilinear}
  composite: |
    first, second, third = unsqueeze_dims(i1, expand1), unsqueeze_dims(i2, expand2), unsqueeze_dims(i3, expand3)
    # Reducing before the multiplication by the third factor keeps the intermediate result small.
    sum_dims = [d % first.ndim for d in sumdim]
    early_sum_dims = [d for d in sum_dims if d in [e % first.ndim for e in expand3]]
    product = (sum(first * second, early_sum_dims, True) if early_sum_dims else first * second) * third
    out = sum(product, sum_dims) if sum_dims else product
  backward: _trilinear_grad

- backward_op: _trilinear_grad
  composite: |
    i1_grad = _trilinear(out_grad, i2, i3, sumdim, expand2, expand3, expand1)
    i2_grad = _trilinear(i1, out_grad, i3, expand1, sumdim, expand3, expand2)
    i3_grad = _trilinear(i1, i2, out_grad, expand1, expand2, sumdim, expand3)

- helper: unsqueeze_dims
  args: (Tensor x, int[] dims)
  output: Tensor(out)
  composite: |
    rank = x.ndim + len(dims)
    source_dims = [d for d in range(rank) if d not in [e % rank for e in dims]]
    out = reshape(x, [x.shape[source_dims.index(d)] if d in source_dims else 1 for d in range(rank)])

# `offs` holds the end index of each group along the rows, the columns or the contraction dimension,
# depending on which operands are 2-D.
- op: _grouped_mm
  args: (Tensor x, Tensor mat2, Tensor? offs = None, Tensor? bias = None, ScalarType? out_dtype = None)
  output: Tensor(out)
  kernel: {func: aten._grouped_mm}
  non_differentiable: offs
  composite: |
    if bias is not None:
        unsupported("_grouped_mm does not support bias")
    if offs is None:
        product = bmm(x, mat2)
    elif mat2.ndim == 3:
        product = sum(where(make_group_mask(offs, x.shape[0])[..., None], x @ mat2, 0), [0])
    elif x.ndim == 3:
        product = sum(where(make_group_mask(offs, mat2.shape[1])[:, None], x @ mat2, 0), [0])
    else:
        group_mask = make_group_mask(offs, x.shape[1])
        product = where(group_mask[:, None], x, 0) @ where(group_mask[..., None], mat2, 0)
    out = product.to(x.dtype if out_dtype is None else out_dtype)
  backward: _grouped_mm_grad

- backward_op: _grouped_mm_grad
  composite: |
    grad = contiguous(out_grad.to(x.dtype))
    left_grad, right_grad = _grouped_mm(grad, mat2.mT, offs), _grouped_mm(x.mT, grad, offs)
    # The kernel leaves the elements after the last group uninitialized.
    if offs is not None and x.ndim == 2:
        left_grad = where(make_indices_along(x, 0 if mat2.ndim == 3 else 1) < offs[-1], left_grad, 0)
    if offs is not None and mat2.ndim == 2:
        right_grad = where(make_indices_along(mat2, 1 if x.ndim == 3 else 0) < offs[-1], right_grad, 0)
    x_grad = left_grad
    mat2_grad = right_grad

- helper: make_group_mask
  args: (Tensor ends, int length)
  output: Tensor(out)
  composite: |
    positions = arange(length, device=ends.device)
    out = (positions >= constant_pad_nd(ends, [1, -1])[:, None]) & (positions < ends[:, None])
