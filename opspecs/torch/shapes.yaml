# Functions that rearrange, join, split and select elements.

- helper: torch_atleast_1d
  args: (Tensor input)
  composite: out = input[None] if input.ndim == 0 else input

- helper: torch_atleast_2d
  args: (Tensor input)
  composite: out = reshape(input, [1] * max(2 - input.ndim, 0) + input.shape)

- helper: torch_atleast_3d
  args: (Tensor input)
  composite: out = input if input.ndim >= 3 else torch.atleast_2d(input)[..., None]

- helper: torch_hstack
  args: (Tensor[] tensors)
  composite: out = cat([torch.atleast_1d(tensor) for tensor in tensors], 0 if tensors[0].ndim <= 1 else 1)

- helper: torch_vstack
  args: (Tensor[] tensors)
  composite: out = cat([torch.atleast_2d(tensor) for tensor in tensors], 0)

- helper: torch_dstack
  args: (Tensor[] tensors)
  composite: out = cat([torch.atleast_3d(tensor) for tensor in tensors], 2)

- helper: torch_column_stack
  args: (Tensor[] tensors)
  composite: out = cat([reshape(tensor, [tensor.numel(), 1]) if tensor.ndim <= 1 else tensor for tensor in tensors], 1)

- helper: torch_block_diag
  args: (Tensor[] tensors)
  composite: out = block_diag(tensors)

- helper: torch_concatenate
  args: (Tensor[] tensors, int dim = 0)
  composite: out = cat(tensors, dim)

- helper: torch_tensor_split
  args: (Tensor input, int sections, int dim = 0)
  output: Tensor[](out)
  composite: |
    length = input.shape[dim]
    out = split_with_sizes(input, [(length + sections - 1 - index) // sections for index in range(sections)], dim)

- helper: torch_tensor_split
  args: (Tensor input, int[] indices, int dim = 0)
  output: Tensor[](out)
  composite: out = [slice(input, dim, start, end) for start, end in zip([0] + indices, indices + [input.shape[dim]])]

- helper: torch_hsplit
  args: (Tensor input, int sections)
  output: Tensor[](out)
  composite: out = shared.split_equally(input, sections, 0 if input.ndim == 1 else 1)

- helper: torch_hsplit
  args: (Tensor input, int[] indices)
  output: Tensor[](out)
  composite: out = torch.tensor_split(input, indices, 0 if input.ndim == 1 else 1)

- helper: torch_vsplit
  args: (Tensor input, int sections)
  output: Tensor[](out)
  composite: out = shared.split_equally(input, sections, 0)

- helper: torch_vsplit
  args: (Tensor input, int[] indices)
  output: Tensor[](out)
  composite: out = torch.tensor_split(input, indices, 0)

- helper: torch_dsplit
  args: (Tensor input, int sections)
  output: Tensor[](out)
  composite: out = shared.split_equally(input, sections, 2)

- helper: torch_dsplit
  args: (Tensor input, int[] indices)
  output: Tensor[](out)
  composite: out = torch.tensor_split(input, indices, 2)

- helper: shared_split_equally
  args: (Tensor input, int sections, int dim)
  output: Tensor[](out)
  composite: out = split_with_sizes(input, [input.shape[dim] // sections] * sections, dim)

- helper: torch_broadcast_tensors
  args: (Tensor[] tensors)
  output: Tensor[](out)
  composite: |
    rank = max([tensor.ndim for tensor in tensors])
    aligned = [reshape(tensor, [1] * (rank - tensor.ndim) + tensor.shape) for tensor in tensors]
    shape = [max([tensor.shape[dim] for tensor in aligned]) * min(min([tensor.shape[dim] for tensor in aligned]), 1) for dim in range(rank)]
    out = [expand(tensor, shape) for tensor in tensors]

- helper: torch_meshgrid
  args: (Tensor[] tensors, *, str? indexing = None)
  output: Tensor[](out)
  composite: |
    if indexing is not None and indexing not in ["ij", "xy"]:
        unsupported("pass indexing 'ij' or 'xy'")
    rank = len(tensors)
    shape = [tensor.numel() for tensor in tensors]
    grids = [expand(reshape(tensor, [1] * dim + [tensor.numel()] + [1] * (rank - dim - 1)), shape) for dim, tensor in enumerate(tensors)]
    out = [transpose(grid, 0, 1) for grid in grids] if indexing == "xy" and rank > 1 else grids

- helper: torch_cartesian_prod
  args: (Tensor[] tensors)
  composite: out = tensors[0] if len(tensors) == 1 else stack([flatten(grid) for grid in torch.meshgrid(tensors)], 1)

- helper: torch_tile
  args: (Tensor input, int[] dims)
  composite: out = repeat(input, [1] * max(input.ndim - len(dims), 0) + dims)

- helper: torch_ravel
  args: (Tensor input)
  composite: out = reshape(input, [input.numel()])

- helper: torch_swapaxes
  args: (Tensor input, int axis0, int axis1)
  composite: out = transpose(input, axis0, axis1)

- helper: torch_adjoint
  args: (Tensor input)
  composite: out = input if input.ndim == 0 else mH(input)

- helper: torch_fliplr
  args: (Tensor input)
  composite: out = flip(input, [1])

- helper: torch_flipud
  args: (Tensor input)
  composite: out = flip(input, [0])

- helper: torch_movedim
  args: (Tensor input, int[] source, int[] destination)
  composite: |
    sources, destinations = [dim % input.ndim for dim in source], [dim % input.ndim for dim in destination]
    other_sources = [dim for dim in range(input.ndim) if dim not in sources]
    other_destinations = [dim for dim in range(input.ndim) if dim not in destinations]
    out = permute(input, [(sources + other_sources)[(destinations + other_destinations).index(dim)] for dim in range(input.ndim)])

- helper: torch_diag
  args: (Tensor input, int diagonal = 0)
  composite: |
    if input.ndim not in [1, 2]:
        unsupported("pass a tensor with 1 or 2 dimensions")
    out = diag_embed(input, diagonal) if input.ndim == 1 else diagonal(input, diagonal)

- helper: torch_diagflat
  args: (Tensor input, int offset = 0)
  composite: out = diag_embed(torch.ravel(input), offset)

- helper: torch_repeat_interleave
  args: (Tensor input, int repeats, int? dim = None, *, int? output_size = None)
  composite: out = repeat_interleave(torch.ravel(input), repeats, 0) if dim is None else repeat_interleave(input, repeats, dim)

- helper: torch_repeat_interleave
  args: (Tensor input, Tensor repeats, int? dim = None, *, int? output_size = None)
  composite: |
    source = torch.ravel(input) if dim is None else input
    axis = 0 if dim is None else dim
    out = index_select(source, axis, repeat_interleave(contiguous(expand(repeats, [source.shape[axis]])), output_size=output_size))

- helper: Tensor_sum_to_size
  args: (Tensor input, int[] size)
  composite: out = sum_to(input, size)

- helper: Tensor_ndimension
  args: (Tensor input)
  output: int(out)
  composite: out = input.ndim

- helper: Tensor_nelement
  args: (Tensor input)
  output: int(out)
  composite: out = input.numel()

- helper: torch_where
  args: (Tensor condition)
  output: Tensor[](out)
  composite: out = unbind(nonzero(torch.atleast_1d(condition)), 1)

- helper: torch_nonzero
  args: (Tensor input, *, bool as_tuple = False)
  composite: |
    if as_tuple:
        unsupported("pass a constant as as_tuple")
    out = nonzero(input)

- helper: torch_nonzero
  args: (Tensor input, *, bool as_tuple)
  output: Tensor[](out)
  composite: |
    if not as_tuple:
        unsupported("pass a constant as as_tuple")
    out = torch.where(input)

- helper: torch_argwhere
  args: (Tensor input)
  composite: out = nonzero(input)

- helper: torch_argsort
  args: (Tensor input, int dim = -1, bool descending = False, *, bool stable)
  composite: out = sort(input, stable=stable, dim=dim, descending=descending)[1]

- helper: torch_sort
  args: (Tensor input, int dim = -1, bool descending = False, *, bool stable)
  output: Tensor(values), Tensor(indices)
  composite: values, indices = sort(input, stable=stable, dim=dim, descending=descending)

- helper: torch_msort
  args: (Tensor input)
  composite: out = sort(input, 0)[0]

- helper: torch_tril_indices
  args: (int row, int col, int offset = 0, *, ScalarType dtype = int64, Device? device = None)
  composite: out = cast(t(nonzero(tril(ones([row, col], dtype=torch.bool, device=device), offset))), dtype)

- helper: torch_triu_indices
  args: (int row, int col, int offset = 0, *, ScalarType dtype = int64, Device? device = None)
  composite: out = cast(t(nonzero(triu(ones([row, col], dtype=torch.bool, device=device), offset))), dtype)

- helper: torch_unravel_index
  args: (Tensor indices, int[] shape)
  output: Tensor[](out)
  composite: out = [indices // prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]

- helper: torch_atleast_1d
  args: (Tensor[] tensors)
  output: Tensor[](out)
  composite: out = [reshape(tensor, [1] * max(1 - tensor.ndim, 0) + tensor.shape) for tensor in tensors]

- helper: torch_atleast_2d
  args: (Tensor[] tensors)
  output: Tensor[](out)
  composite: out = [torch.atleast_2d(tensor) for tensor in tensors]

- helper: torch_atleast_3d
  args: (Tensor[] tensors)
  output: Tensor[](out)
  composite: out = [torch.atleast_3d(tensor) for tensor in tensors]

- helper: shared_find_unique
  args: (Tensor input, bool sorted, int? dim, bool matches_results)
  output: Tensor(out), Tensor(inverse), Tensor(counts)
  composite: |
    if dim is not None:
        unsupported("remove dim")
    if not matches_results:
        unsupported("pass constants as return_inverse and return_counts")
    out, inverse, counts = _unique2(input, sorted, True, True)

# The flags determine the number of results, so each combination of them is an overload.
- helper: torch_unique
  args: (Tensor input, bool sorted = True, bool return_inverse = False, bool return_counts = False, int? dim = None)
  composite: out = shared.find_unique(input, sorted, dim, not return_inverse and not return_counts)[0]

- helper: torch_unique
  args: (Tensor input, bool sorted = True, bool return_inverse = False, *, bool return_counts = False, int? dim = None)
  output: Tensor(out), Tensor(inverse)
  composite: out, inverse, _ = shared.find_unique(input, sorted, dim, return_inverse and not return_counts)

- helper: torch_unique
  args: (Tensor input, bool sorted = True, bool return_inverse = False, bool return_counts = False, *, int? dim = None)
  output: Tensor(out), Tensor(counts)
  composite: out, _, counts = shared.find_unique(input, sorted, dim, return_counts and not return_inverse)

- helper: torch_unique
  args: (Tensor input, bool sorted = True, *, bool return_inverse, bool return_counts, int? dim = None)
  output: Tensor(out), Tensor(inverse), Tensor(counts)
  composite: out, inverse, counts = shared.find_unique(input, sorted, dim, return_inverse and return_counts)

- helper: torch_combinations
  args: (Tensor input, int r = 2, bool with_replacement = False)
  composite: |
    if r < 1:
        unsupported("pass r >= 1")
    indices = stack([flatten(grid) for grid in torch.meshgrid([arange(input.shape[0], device=input.device)] * r)], 1)
    is_ordered = all(indices[:, 1:] >= indices[:, :-1] + (0 if with_replacement else 1), 1)
    out = take(input, index_select(indices, 0, nonzero(is_ordered)[:, 0]))

- helper: torch_randint
  args: (int high, int[] size, *, ScalarType dtype = int64, Device? device = None)
  composite: out = randint(0, high, size, dtype=dtype, device=device)

- helper: torch_randint_like
  args: (Tensor input, int high, *, ScalarType? dtype = None)
  composite: out = torch.randint_like(input, 0, high, dtype=dtype)

- helper: torch_randint_like
  args: (Tensor input, int low, int high, *, ScalarType? dtype = None)
  composite: out = randint(low, high, input.shape, dtype=input.dtype if dtype is None else dtype, device=input.device)
