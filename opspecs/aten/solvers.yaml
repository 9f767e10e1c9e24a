# Inverses, linear systems, determinants and matrix functions.

# The rules refactorize their inputs: the factors that a kernel returns are not differentiable, so
# using them would drop terms from the second order on.
- helper: inverse
  args: (Tensor x)
  output: Tensor(out)
  composite: out = linalg_inv_ex(x)[0]

- helper: solve
  args: (Tensor A, Tensor B, *, bool left = True)
  output: Tensor(out)
  composite: out = _linalg_solve_ex(A, B, left=left)[0]

- helper: solve_triangular
  args: (Tensor A, Tensor B, *, bool upper, bool left = True, bool unitriangular = False)
  output: Tensor(out)
  composite: out = linalg_solve_triangular(A, B, upper=upper, left=left, unitriangular=unitriangular)

# The gradient of a linear system's coefficient matrix, from the gradient of its right-hand side.
- helper: compute_coefficient_grad
  args: (Tensor rhs_grad, Tensor solution, bool left)
  output: Tensor(out)
  composite: out = -(rhs_grad @ solution.mH if left else solution.mH @ rhs_grad)

- helper: extract_triangle
  args: (Tensor x, bool upper, bool is_strict)
  output: Tensor(out)
  composite: out = triu(x, 1 if is_strict else 0) if upper else tril(x, -1 if is_strict else 0)

- op: linalg_inv_ex
  args: (Tensor A, *, bool check_errors = False)
  output: Tensor(inverse), Tensor(info)
  kernel: {func: aten.linalg_inv_ex}
  non_differentiable: info
  verify: {A: {shape: [n, n]}}
  backward: linalg_inv_ex_grad

- backward_op: linalg_inv_ex_grad
  complex: true
  composite: A_grad = -(inverse.mH @ inverse_grad @ inverse.mH)

- op: _linalg_solve_ex
  args: (Tensor A, Tensor B, *, bool left = True, bool check_errors = False)
  output: Tensor(result), Tensor(LU), Tensor(pivots), Tensor(info)
  kernel: {func: aten._linalg_solve_ex}
  non_differentiable: LU, pivots, info
  verify: {A: {shape: [n, n]}, B: {shape: [n, n]}}
  backward: _linalg_solve_ex_grad

- backward_op: _linalg_solve_ex_grad
  complex: true
  composite: |
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    rhs_grad = solve(A.mH, result_grad[..., None] if is_vector else result_grad, left=left)
    A_grad = compute_coefficient_grad(rhs_grad, result[..., None] if is_vector else result, left)
    B_grad = rhs_grad[..., 0] if is_vector else rhs_grad

- op: linalg_solve_triangular
  args: (Tensor x, Tensor B, *, bool upper, bool left = True, bool unitriangular = False)
  output: Tensor(out)
  kernel: {func: aten.linalg_solve_triangular}
  verify: {x: {shape: [n, n], range: [1, 2]}, B: {shape: [n, n]}}
  backward: linalg_solve_triangular_grad

- backward_op: linalg_solve_triangular_grad
  complex: true
  composite: |
    B_grad = solve_triangular(x.mH, out_grad, upper=not upper, left=left, unitriangular=unitriangular)
    x_grad = extract_triangle(compute_coefficient_grad(B_grad, out, left), upper, unitriangular)

- op: triangular_solve
  args: (Tensor x, Tensor A, bool upper = True, bool transpose = False, bool unitriangular = False)
  output: Tensor(solution), Tensor(cloned_coefficient)
  kernel: {func: aten.triangular_solve}
  verify: {x: {shape: [n, columns]}, A: {shape: [n, n], range: [1, 2]}}
  backward: triangular_solve_grad

- backward_op: triangular_solve_grad
  complex: true
  composite: |
    x_grad = solve_triangular(conj(A) if transpose else A.mH, solution_grad, upper=upper == transpose, unitriangular=unitriangular)
    dense_grad = compute_coefficient_grad(x_grad, solution, True)
    A_grad = extract_triangle(dense_grad.mT if transpose else dense_grad, upper, unitriangular) + cloned_coefficient_grad

- op: cholesky_solve
  args: (Tensor x, Tensor input2, bool upper = False)
  output: Tensor(out)
  kernel: {func: aten.cholesky_solve}
  verify: {x: {shape: [n, columns]}, input2: {shape: [n, n], range: [1, 2]}}
  backward: cholesky_solve_grad

- backward_op: cholesky_solve_grad
  complex: true
  composite: |
    x_grad = cholesky_solve(out_grad, input2, upper)
    factor = extract_triangle(input2, upper, False)
    input2_grad = extract_triangle(compute_gram_factor_grad(compute_coefficient_grad(x_grad, out, True), factor, upper), upper, False)

# As in PyTorch, this gradient treats the factor as a full matrix whose unused triangle is zero.
- op: cholesky_inverse
  args: (Tensor x, bool upper = False)
  output: Tensor(out)
  kernel: {func: aten.cholesky_inverse}
  verify: {x: {matrix: lower_triangular}, upper: {values: [false]}}
  backward: cholesky_inverse_grad

- backward_op: cholesky_inverse_grad
  complex: true
  composite: |
    # The unused triangle has the value 0 but keeps its derivatives, which higher orders need.
    unused_triangle = extract_triangle(make_perturbation(where(isfinite(x), x, 0)), not upper, True)
    x_grad = compute_gram_factor_grad(-(out @ out_grad @ out), extract_triangle(x, upper, False) + unused_triangle, upper)

- helper: compute_gram_factor_grad
  args: (Tensor grad, Tensor factor, bool upper)
  output: Tensor(out)
  composite: out = factor @ (grad + grad.mH) if upper else (grad + grad.mH) @ factor

- op: linalg_lu_solve
  args: (Tensor LU, Tensor pivots, Tensor B, *, bool left = True, bool adjoint = False)
  output: Tensor(out)
  kernel: {func: aten.linalg_lu_solve}
  non_differentiable: pivots
  backward: linalg_lu_solve_grad

- backward_op: linalg_lu_solve_grad
  complex: true
  composite: |
    B_grad = linalg_lu_solve(LU, pivots, out_grad, left=left, adjoint=not adjoint)
    dense_grad = compute_coefficient_grad(B_grad, out, left)
    P, L, U = lu_unpack(LU, pivots)
    pivoted = P.mT @ (dense_grad.mH if adjoint else dense_grad)
    LU_grad = tril(pivoted @ U.mH, -1) + triu(L.mH @ pivoted)

- op: linalg_pinv_atol_rtol_tensor
  args: (Tensor x, *, Tensor? atol = None, Tensor? rtol = None, bool hermitian = False)
  output: Tensor(out)
  kernel: {func: aten.linalg_pinv.atol_rtol_tensor}
  verify: {atol: {shape: [], range: [1e-9, 2e-9]}, rtol: {shape: [], range: [1e-9, 2e-9]}}
  non_differentiable: atol, rtol
  backward: linalg_pinv_atol_rtol_tensor_grad

- backward_op: linalg_pinv_atol_rtol_tensor_grad
  complex: true
  max_order: 3
  invoke: x_grad = compute_pinv_grad(out_grad, x, out, atol, rtol, False)
  composite: x_grad = compute_pinv_grad(out_grad, x, out, atol, rtol, True)

# `supports_higher_order` adds terms whose value is zero, and which make the next two derivatives
# correct.
- helper: compute_pinv_grad
  args: (Tensor grad, Tensor x, Tensor inverse, Tensor? atol, Tensor? rtol, bool supports_higher_order)
  output: Tensor(out)
  composite: |
    left_term = grad.mH @ inverse @ inverse.mH
    right_term = inverse.mH @ (inverse @ grad.mH)
    grad_base = left_term - x @ (inverse @ left_term) + right_term - (right_term @ inverse) @ x - inverse.mH @ (grad @ inverse.mH)
    # `grad_base` is exact if the truncated singular values are zero. In general the gradient solves
    # Z = grad_base + compute_coupling(Z), which decouples into pairs of entries in the basis of
    # singular vectors.
    U, S, Vh = _linalg_svd(where(isfinite(x), detach(x), 0))
    is_truncated = is_below_tolerance(S, x, atol, rtol)
    is_pair = is_truncated[..., None] & ~is_truncated[..., None, :]
    truncated_ratios = where(is_pair, S[..., None] / where(is_pair, S[..., None, :], 1), 0)
    ratios = truncated_ratios + truncated_ratios.mT
    out = solve_coupled_system(grad_base, U, ratios, Vh)
    if supports_higher_order:
        # The basis is treated as a constant, so each refinement iteration makes one more order
        # correct.
        residual = where(any(is_truncated, -1)[..., None, None], x - x @ inverse @ x, 0)
        truncated = (U * where(is_truncated, S, 0)[..., None, :]) @ Vh + make_perturbation(residual)
        out = solve_coupled_system(grad_base + compute_coupling_perturbation(out, inverse.mH, truncated), U, ratios, Vh)
        out = solve_coupled_system(grad_base + compute_coupling_perturbation(out, inverse.mH, truncated), U, ratios, Vh)

- helper: is_below_tolerance
  args: (Tensor values, Tensor x, Tensor? atol, Tensor? rtol)
  output: Tensor(out)
  composite: |
    largest = values[..., :1]
    tolerance = largest * (finfo(values.dtype).eps * max(x.shape[-2:])) if rtol is None else largest * rtol[..., None]
    if atol is not None:
        tolerance = maximum(atol[..., None], where(atol[..., None] > 0, 0, tolerance) if rtol is None else tolerance)
    out = values <= tolerance

- helper: solve_coupled_system
  args: (Tensor x, Tensor U, Tensor ratios, Tensor Vh)
  output: Tensor(out)
  composite: |
    projected = U.mH @ x @ Vh.mH
    out = x + U @ (ratios * (ratios * projected + projected.mH) / (1 - ratios * ratios)) @ Vh

- helper: compute_coupling
  args: (Tensor x, Tensor retained, Tensor truncated)
  output: Tensor(out)
  composite: out = retained @ (x.mH @ truncated) + truncated @ (x.mH @ retained)

- helper: compute_coupling_perturbation
  args: (Tensor x, Tensor retained, Tensor truncated)
  output: Tensor(out)
  composite: out = compute_coupling(x, retained, truncated) - compute_coupling(x, detach(retained), detach(truncated))

# A tensor with the value zero and the derivatives of `x`.
- helper: make_perturbation
  args: (Tensor x)
  output: Tensor(out)
  composite: out = x - detach(x)

- op: linalg_lstsq
  args: (Tensor x, Tensor b, float? rcond = None, *, str? driver = None)
  output: Tensor(solution), Tensor(residuals), Tensor(rank), Tensor(singular_values)
  kernel: {func: aten.linalg_lstsq}
  verify: {rcond: {values: [None]}}
  non_differentiable: rank, singular_values
  backward: linalg_lstsq_grad

- backward_op: linalg_lstsq_grad
  complex: true
  max_order: 3
  invoke: x_grad, b_grad = compute_lstsq_grads(solution_grad, residuals_grad, x, b, rcond, driver, solution, residuals, rank, False)
  composite: x_grad, b_grad = compute_lstsq_grads(solution_grad, residuals_grad, x, b, rcond, driver, solution, residuals, rank, True)

- helper: compute_lstsq_grads
  args: (Tensor? solution_grad, Tensor? residuals_grad, Tensor x, Tensor b, float? rcond, str? driver, Tensor solution, Tensor residuals, Tensor rank, bool supports_higher_order)
  output: Tensor(x_grad), Tensor(b_grad)
  composite: |
    is_vector = b.ndim == 1 or (b.ndim == x.ndim - 1 and b.shape == x.shape[:-1])
    rhs = b[..., None] if is_vector else b
    grad_matrix, grad_rhs = zeros_like(x), zeros_like(rhs)
    if solution_grad is not None:
        grad = solution_grad[..., None] if is_vector else solution_grad
        # The driver "gels" does not truncate, and returns an empty `rank`.
        cutoff = None if rcond is None or not rank.numel() else full([], rcond, dtype=float64, device=x.device)
        if cutoff is not None and driver != "gelsd" and driver != "gelss":
            S = _linalg_svd(detach(x), False, False)[1]
            is_zero = S <= 10 * finfo(S.dtype).eps * max(x.shape[-2:]) * S[..., :1]
            is_truncated = is_below_tolerance(S, x, None, cutoff) | (make_indices_along(S, -1) >= rank[..., None])
            grad = assert_all(grad, is_zero | ~is_truncated, "lstsq with driver='gelsy' has no gradient if rcond truncates nonzero singular values; use driver='gelsd'")
        pseudoinverse = linalg_pinv(x, rtol=cutoff)
        grad_matrix = compute_pinv_grad(grad @ rhs.mH, x, pseudoinverse, None, cutoff, supports_higher_order)
        grad_rhs = pseudoinverse.mH @ grad
    if residuals_grad is not None and residuals.numel():
        solution_matrix = solution[..., None] if is_vector else solution
        error = 2 * residuals_grad[..., None, :] * (x @ solution_matrix - rhs)
        grad_matrix, grad_rhs = grad_matrix + error @ solution_matrix.mH, grad_rhs - error
    x_grad = grad_matrix
    b_grad = grad_rhs[..., 0] if is_vector else grad_rhs

- op: _linalg_det
  args: (Tensor A)
  output: Tensor(result), Tensor(LU), Tensor(pivots)
  kernel: {func: aten._linalg_det}
  verify: {A: {shape: [n, n], range: [-2, 2]}}
  non_differentiable: LU, pivots
  backward: _linalg_det_grad

- backward_op: _linalg_det_grad
  complex: true
  max_order: 3
  invoke: A_grad = result_grad[..., None, None] * compute_cofactors(A, result, False)
  composite: A_grad = result_grad[..., None, None] * compute_cofactors(A, result, True)

# Computes the cofactors from the inverse, or from the SVD if `A` is nearly singular. The branch
# that is not selected receives `safe_matrix`, so that it stays finite.
- helper: compute_cofactors
  args: (Tensor A, Tensor determinant, bool supports_higher_order)
  output: Tensor(out)
  composite: |
    matrix_norm = compute_frobenius_norm(detach(A))
    is_well_conditioned = matrix_norm * compute_frobenius_norm(inverse(detach(A))) < A.shape[-1] / sqrt(finfo(matrix_norm.dtype).eps)
    is_singular = isfinite(matrix_norm) & ~(is_well_conditioned & (abs(determinant[..., None, None]) > finfo(matrix_norm.dtype).tiny))
    safe_matrix = (make_diagonal_mask(A) * (make_indices_along(A, -1) + 1)).to(A.dtype)
    singular = where(is_singular, A, safe_matrix)
    U, S, Vh = _linalg_svd(detach(singular))
    left = U * compute_leave_one_out_product(S, -1)[..., None, :]
    if supports_higher_order:
        left = left + U @ compute_cofactors_perturbation(S, U.mH @ make_perturbation(singular) @ Vh.mH)
    svd_cofactors = conj(_linalg_slogdet(U @ Vh)[0][..., None, None]) * (left @ Vh)
    out = where(is_singular, svd_cofactors, compute_nonsingular_cofactors(where(is_singular, safe_matrix, A)))

# A tensor with the value zero and the first two derivatives of the cofactors of diag(values) +
# perturbation. Cofactors are affine in each entry, so they equal the mean over the 8 nonsingular
# matrices whose three smallest values are shifted up or down. With a fourth zero value, both
# derivatives vanish.
- helper: compute_cofactors_perturbation
  args: (Tensor values, Tensor perturbation)
  output: Tensor(out)
  composite: |
    n = values.shape[-1]
    reverse_indices = n - 1 - make_indices_along(values, -1)
    step = 2 * values[..., max(n - 4, 0) :][..., :1]
    scales = where(reverse_indices < 3, step if n > 3 else where(step == 0, 1, step), values)
    divisors = where(scales == 0, 1, scales)
    is_positive_shift = (arange(8, device=values.device)[:, None] & where(reverse_indices == 2, 4, reverse_indices + 1)) > 0
    shifted_values = where(reverse_indices < 3, (values / divisors)[..., None, :] + where(is_positive_shift, 1, -1), 1)
    nonsingular = where(make_diagonal_mask(perturbation), shifted_values[..., None], 0) + (perturbation / divisors[..., None])[..., None, :, :]
    out = compute_leave_one_out_product(scales, -1)[..., None] * make_perturbation(mean(compute_nonsingular_cofactors(nonsingular), [-3]))

# The determinant times the inverse. Both come from one factorization, so their rounding errors
# cancel.
- helper: compute_nonsingular_cofactors
  args: (Tensor x)
  output: Tensor(out)
  composite: |
    LU, pivots, _ = linalg_lu_factor_ex(x)
    factors = diagonal(LU, 0, -2, -1)
    determinant = prod(where(pivots == make_indices_along(x, -1) + 1, factors, -factors), -1)
    identity = expand(make_diagonal_mask(x).to(x.dtype), x.shape)
    out = conj(determinant[..., None, None]) * linalg_lu_solve(LU, pivots, identity, adjoint=True)

- helper: compute_frobenius_norm
  args: (Tensor x)
  output: Tensor(out)
  composite: out = linalg_vector_norm(x, 2, [-2, -1], True)

- op: _linalg_slogdet
  args: (Tensor A)
  output: Tensor(sign), Tensor(logabsdet), Tensor(LU), Tensor(pivots)
  kernel: {func: aten._linalg_slogdet}
  non_differentiable: LU, pivots
  verify: {A: {shape: [n, n]}}
  backward: _linalg_slogdet_grad

- backward_op: _linalg_slogdet_grad
  complex: true
  composite: |
    grad = complex(logabsdet_grad, imag(sign_grad * conj(sign))) if is_complex(A) else logabsdet_grad
    A_grad = grad[..., None, None] * inverse(A).mH

- op: linalg_matrix_exp
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.linalg_matrix_exp}
  verify: {x: {shape: [n, n]}}
  backward: linalg_matrix_exp_grad

- backward_op: linalg_matrix_exp_grad
  complex: true
  composite: |
    # The gradient is the upper right block of the exponential of a block matrix. `out_grad` is
    # normalized so that its magnitude does not reduce the accuracy.
    n = x.shape[-1]
    matrix_norm = compute_frobenius_norm(detach(out_grad))
    scale = where(matrix_norm == 0, 1, matrix_norm)
    blocks = cat([cat([x.mH, out_grad / scale], -1), cat([zeros_like(x), x.mH], -1)], -2)
    x_grad = linalg_matrix_exp(blocks)[..., :n, n:] * scale
