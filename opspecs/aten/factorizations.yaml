# Matrix factorizations. As in PyTorch, a symmetric input gets a symmetric gradient.

- op: linalg_cholesky_ex
  args: (Tensor x, *, bool upper = False, bool check_errors = False)
  output: Tensor(L), Tensor(info)
  kernel: {func: aten.linalg_cholesky_ex}
  verify: {x: {shape: [..., n, n], matrix: positive_definite}}
  non_differentiable: info
  backward: linalg_cholesky_ex_grad

- backward_op: linalg_cholesky_ex_grad
  complex: true
  composite: x_grad = compute_cholesky_grad(L_grad.mH, L.mH) if upper else compute_cholesky_grad(L_grad, L)

- helper: cholesky
  args: (Tensor x, bool upper = False)
  output: Tensor(out)
  composite: out = linalg_cholesky_ex(x, upper=upper, check_errors=True)[0]

- helper: compute_cholesky_grad
  args: (Tensor grad, Tensor lower)
  output: Tensor(out)
  composite: |
    triangle = tril(lower.mH @ grad) / 2
    inner_grad = triangle + tril(triangle, -1).mH
    out = solve_triangular(lower, solve_triangular(lower.mH, inner_grad, upper=True), upper=False, left=False)

# The Hermitian matrix that has `triangle` as one of its triangles.
- helper: make_hermitian
  args: (Tensor triangle)
  output: Tensor(out)
  composite: |
    symmetrized = triangle + triangle.mH
    out = where(make_diagonal_mask(triangle), symmetrized / 2, symmetrized)

- op: linalg_qr
  args: (Tensor A, str mode = "reduced")
  output: Tensor(Q), Tensor(R)
  kernel: {func: aten.linalg_qr}
  verify: {A: {shape: [rows, columns]}, mode: {values: [reduced]}}
  backward: linalg_qr_grad

- backward_op: linalg_qr_grad
  complex: true
  composite: |
    m, n = A.shape[-2], A.shape[-1]
    if mode == "r" or (mode == "complete" and m > n):
        unsupported("QR with mode='r', or with mode='complete' on a tall matrix, is not differentiable; use mode='reduced'")
    inner = R_grad @ R.mH - Q.mH @ Q_grad
    if m >= n:
        A_grad = solve_triangular(R.mH, Q @ make_hermitian(triu(inner)) + Q_grad, upper=False, left=False)
    else:
        skew = tril(inner.mH - inner)
        square_grad = solve_triangular(R[..., :m].mH, Q @ where(make_diagonal_mask(skew), skew / 2, skew), upper=False, left=False)
        A_grad = constant_pad_nd(square_grad, [0, n - m]) + Q @ R_grad

- op: linalg_lu
  args: (Tensor A, *, bool pivot = True)
  output: Tensor(P), Tensor(L), Tensor(U)
  kernel: {func: aten.linalg_lu}
  non_differentiable: P
  verify: {A: {shape: [rows, columns]}, pivot: {values: [true]}}
  backward: linalg_lu_grad

- backward_op: linalg_lu_grad
  complex: true
  composite: |
    grad = compute_lu_grad(L_grad, U_grad, L, U)
    A_grad = P @ grad if pivot else grad

- op: linalg_lu_factor_ex
  args: (Tensor A, *, bool pivot = True, bool check_errors = False)
  output: Tensor(LU), Tensor(pivots), Tensor(info)
  kernel: {func: aten.linalg_lu_factor_ex}
  non_differentiable: pivots, info
  verify: {A: {shape: [rows, columns]}, pivot: {values: [true]}}
  backward: linalg_lu_factor_ex_grad

- backward_op: linalg_lu_factor_ex_grad
  complex: true
  composite: |
    P, L, U = lu_unpack(LU, pivots)
    k = L.shape[-1]
    A_grad = P @ compute_lu_grad(LU_grad[..., :k], LU_grad[..., :k, :], L, U)

- helper: compute_lu_grad
  args: (Tensor lower_grad, Tensor upper_grad, Tensor lower, Tensor upper)
  output: Tensor(out)
  composite: |
    # The block outside the leading k x k square solves a triangular system with that square.
    k = lower.shape[-1]
    L, U = lower[..., :k, :], upper[..., :k]
    L_grad, U_grad = lower_grad[..., :k, :], upper_grad[..., :k]
    right_block_grad = solve_triangular(L.mH, upper_grad[..., k:], upper=True, unitriangular=True)
    bottom_block_grad = solve_triangular(U.mH, lower_grad[..., k:, :], upper=False, left=False)
    if upper.shape[-1] > k:
        L_grad = L_grad - right_block_grad @ upper[..., k:].mH
    if lower.shape[-2] > k:
        U_grad = U_grad - lower[..., k:, :].mH @ bottom_block_grad
    inner_grad = tril(L.mH @ tril(L_grad, -1), -1) + triu(triu(U_grad) @ U.mH)
    square_grad = solve_triangular(U.mH, solve_triangular(L.mH, inner_grad, upper=True, unitriangular=True), upper=False, left=False)
    out = cat([square_grad, right_block_grad], -1) if upper.shape[-1] > k else cat([square_grad, bottom_block_grad], -2) if lower.shape[-2] > k else square_grad

- op: lu_unpack
  args: (Tensor LU_data, Tensor LU_pivots, bool unpack_data = True, bool unpack_pivots = True)
  output: Tensor(P), Tensor(L), Tensor(U)
  kernel: {func: aten.lu_unpack}
  non_differentiable: LU_pivots, P
  backward: lu_unpack_grad

- backward_op: lu_unpack_grad
  complex: true
  composite: |
    if unpack_data:
        LU_data_grad = pad_to(tril(L_grad, -1), LU_data) + pad_to(triu(U_grad), LU_data)

- op: _linalg_eigh
  args: (Tensor A, str UPLO = "L", bool compute_v = True)
  output: Tensor(eigenvalues), Tensor(eigenvectors)
  kernel: {func: aten._linalg_eigh}
  verify: {A: {shape: [..., n, n], matrix: positive_definite}}
  backward: _linalg_eigh_grad

- backward_op: _linalg_eigh_grad
  complex: true
  composite: |
    values, vectors = eigenvalues, eigenvectors
    if not compute_v:
        values, vectors = _linalg_eigh(A, UPLO, True)
    if eigenvectors_grad is None or not compute_v:
        A_grad = None if eigenvalues_grad is None else (vectors * eigenvalues_grad[..., None, :]) @ vectors.mH
    elif is_complex(A):
        unsupported("complex eigenvectors of a Hermitian matrix have an arbitrary phase")
    else:
        grad_in_basis = vectors.mT @ eigenvectors_grad
        A_grad = vectors @ divide_by_eigengaps((grad_in_basis - grad_in_basis.mT) / 2, values, eigenvalues_grad) @ vectors.mT

# Divides entry (i, j) of `x` by values[j] - values[i], and sets the diagonal to `diagonal`, or to
# 0.
- helper: divide_by_eigengaps
  args: (Tensor x, Tensor values, Tensor? diagonal)
  output: Tensor(out)
  composite: |
    quotient = x / where(make_diagonal_mask(x), 1, values[..., None, :] - values[..., None])
    out = where(make_diagonal_mask(x), 0, quotient) if diagonal is None else where(make_diagonal_mask(x), diagonal[..., None], quotient)

- op: linalg_matrix_sqrth
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.linalg_matrix_sqrth}
  verify: {x: {shape: [..., n, n], matrix: positive_definite}}
  composite: |
    values, vectors = _linalg_eigh(x)
    out = (vectors * sqrt(clamp_min(values, 0))[..., None, :]) @ vectors.mH
  backward: linalg_matrix_sqrth_grad

- backward_op: linalg_matrix_sqrth_grad
  complex: true
  composite: x_grad = compute_matrix_sqrt_grad(out_grad, out)

- op: linalg_polar
  args: (Tensor A)
  output: Tensor(U), Tensor(H)
  kernel: {func: aten.linalg_polar}
  verify: {A: {shape: [..., 4, 3]}}
  composite: |
    left, values, right = _linalg_svd(A)
    U, H = left @ right, (right.mH * values[..., None, :]) @ right
  backward: linalg_polar_grad

- backward_op: linalg_polar_grad
  complex: true
  composite: |
    # H is the square root of A.mH @ A, and U is A @ inverse(H).
    direct_grad = zeros_like(A) if U_grad is None else solve(H, U_grad, left=False)
    A_grad = direct_grad + 2 * A @ compute_matrix_sqrt_grad(H_grad - U.mH @ direct_grad, H)

# The gradient of a Hermitian matrix, from the gradient `grad` of its square root `root`.
- helper: compute_matrix_sqrt_grad
  args: (Tensor grad, Tensor root)
  output: Tensor(out)
  composite: |
    values, vectors = _linalg_eigh(root)
    grad_in_basis = vectors.mH @ (grad + grad.mH) @ vectors / 2
    out = vectors @ (grad_in_basis / (values[..., None, :] + values[..., None])) @ vectors.mH

- op: linalg_eig
  args: (Tensor x)
  output: Tensor(eigenvalues), Tensor(eigenvectors)
  kernel: {func: aten.linalg_eig}
  verify: {x: {shape: [n, n]}}
  backward: linalg_eig_grad

- backward_op: linalg_eig_grad
  complex: true
  composite: |
    V = eigenvectors
    if eigenvectors_grad is None or not V.numel():
        inner = None if eigenvalues_grad is None else eigenvalues_grad[..., None] * V.mH
    else:
        # Each eigenvector is normalized to length 1, with its largest real component constrained to
        # stay real.
        projection = sum(conj(V) * eigenvectors_grad, [-2], True)
        is_phase_reference = make_indices_along(V, -2) == argmax(where(imag(V) == 0, abs(real(V)), 0), -2, True)
        phase = where(is_phase_reference, imag(projection) / where(is_phase_reference, real(V), 1), 0)
        grad = eigenvectors_grad - V * real(projection) - complex(zeros_like(phase), phase)
        inner = divide_by_eigengaps(V.mH @ grad, conj(eigenvalues), eigenvalues_grad) @ V.mH
    x_grad = None if inner is None else solve(V.mH, inner)

- op: _linalg_svd
  args: (Tensor A, bool full_matrices = False, bool compute_uv = True, *, str? driver = None)
  output: Tensor(U), Tensor(S), Tensor(Vh)
  kernel: {func: aten._linalg_svd}
  verify: {A: {shape: [rows, columns]}, full_matrices: {values: [false]}, driver: {values: [None]}}
  backward: _linalg_svd_grad

- backward_op: _linalg_svd_grad
  complex: true
  composite: |
    k = S.shape[-1]
    left, right = U, Vh
    if not compute_uv:
        left, _, right = _linalg_svd(A, False, True, driver=driver)
    left, right = left[..., :k], right[..., :k, :]
    grad = zeros_like(A) if S_grad is None else (left * S_grad[..., None, :]) @ right
    if compute_uv and is_complex(A) and (U_grad is not None or Vh_grad is not None):
        unsupported("complex singular vectors have an arbitrary phase")
    if compute_uv and U_grad is not None:
        grad = grad + compute_singular_vector_grad(U_grad[..., :k], left, S) @ right
    if compute_uv and Vh_grad is not None:
        grad = grad + left @ compute_singular_vector_grad(Vh_grad[..., :k, :].mT, right.mT, S).mT
    if compute_uv and full_matrices and U_grad is not None and A.shape[-2] > k:
        grad = grad + compute_complement_basis_grad(U_grad[..., k:], U[..., k:], left, S) @ right
    if compute_uv and full_matrices and Vh_grad is not None and A.shape[-1] > k:
        grad = grad + left @ compute_complement_basis_grad(Vh_grad[..., k:, :].mT, Vh[..., k:, :].mT, right.mT, S).mT
    A_grad = grad

# The singular vectors after the first k are an arbitrary basis of the orthogonal complement of
# `vectors`. Only that subspace is differentiable.
- helper: compute_complement_basis_grad
  args: (Tensor grad, Tensor complement, Tensor vectors, Tensor values)
  output: Tensor(out)
  composite: |
    out = -(complement @ (grad.mT @ vectors)) / values[..., None, :]
    if complement.shape[-1] > 1:
        grad_in_basis = detach(complement).mT @ detach(grad)
        depends_on_basis = abs(grad_in_basis - grad_in_basis.mT) > sqrt(finfo(values.dtype).eps) * compute_frobenius_norm(detach(grad))
        out = assert_all(out, ~depends_on_basis, "the extra vectors of svd(full_matrices=True) are an arbitrary basis, so a loss that depends on more than their span has no gradient")

- helper: compute_singular_vector_grad
  args: (Tensor grad, Tensor vectors, Tensor values)
  output: Tensor(out)
  composite: |
    grad_in_basis = vectors.mT @ grad
    subspace_grad = vectors @ (divide_by_eigengaps(grad_in_basis - grad_in_basis.mT, values * values, None) * values[..., None, :])
    out = subspace_grad + (grad - vectors @ grad_in_basis) / values[..., None, :] if vectors.shape[-2] > vectors.shape[-1] else subspace_grad

# A product of Householder reflections is I - V T V^H with T triangular, so the rules need no loop.
- op: linalg_householder_product
  args: (Tensor input, Tensor tau)
  output: Tensor(out)
  kernel: {func: aten.linalg_householder_product}
  verify: {input: {shape: [4, 3], range: [-0.5, 0.5]}, tau: {shape: [2]}}
  backward: linalg_householder_product_grad

- backward_op: linalg_householder_product_grad
  complex: true
  composite: |
    identity = make_diagonal_mask(input).to(input.dtype)
    input_grad, tau_grad = compute_householder_grads(out_grad, identity, input, tau)

- op: ormqr
  args: (Tensor x, Tensor input2, Tensor input3, bool left = True, bool transpose = False)
  output: Tensor(out)
  kernel: {func: aten.ormqr}
  verify: {x: {shape: [4, 3], range: [-0.5, 0.5]}, input2: {shape: [3]}, input3: {shape: [4, 4]}}
  backward: ormqr_grad

- backward_op: ormqr_grad
  complex: true
  composite: |
    input3_grad = ormqr(x, input2, out_grad, left, not transpose)
    grad, operand = (out_grad if left else input3.mH), (input3 if left else out_grad.mH)
    x_grad, input2_grad = compute_householder_grads(operand if transpose else grad, grad if transpose else operand, x, input2)

# The gradients of `packed` and `tau`, if the product of the reflections has the gradient `grad @
# operand.mH`.
- helper: compute_householder_grads
  args: (Tensor grad, Tensor operand, Tensor packed, Tensor tau)
  output: Tensor(packed_grad), Tensor(tau_grad)
  composite: |
    columns = packed[..., : tau.shape[-1]]
    V = where(make_diagonal_mask(columns), 1, tril(columns))
    strict_gram = triu(V.mH @ V, 1)
    coupling = tau[..., None] * strict_gram
    weights = solve_triangular(coupling, tau[..., None] * (V.mH @ operand), upper=True, unitriangular=True)
    adjoint_weights = -solve_triangular(coupling.mH, V.mH @ grad, upper=False, unitriangular=True)
    tau_grad = sum(adjoint_weights * conj(V.mH @ operand - strict_gram @ weights), [-1])
    scaled_adjoint = conj(tau[..., None]) * adjoint_weights
    gram_grad = -triu(scaled_adjoint @ weights.mH, 1)
    V_grad = operand @ scaled_adjoint.mH - grad @ weights.mH + V @ (gram_grad + gram_grad.mH)
    packed_grad = pad_to(tril(V_grad, -1), packed)
