"""How tracing treats each attribute of `Tensor`, of a `grad_fn` and of a Function's `ctx`.

Access to a name in none of these sets raises, and a test fails until it is classified.
"""

# ruff: noqa: SIM905

#: The attributes of every Python object.
PYTHON_OBJECT = frozenset("""
    __annotate_func__ __annotations__ __annotations_cache__ __class__ __delattr__
    __dict__ __dir__ __doc__ __eq__ __firstlineno__ __format__ __ge__ __getattribute__
    __getstate__ __gt__ __hash__ __init__ __init_subclass__ __le__ __lt__ __module__
    __ne__ __new__ __reduce__ __reduce_ex__ __repr__ __setattr__ __sizeof__
    __slotnames__ __static_attributes__ __str__ __subclasshook__ __weakref__
    """.split())

#: `Tensor` attributes that reach the dispatcher, or that `TracedTensor` overrides.
RECORDED = frozenset("""
    H T __abs__ __add__ __and__ __bool__ __complex__ __contains__ __deepcopy__ __div__
    __float__ __floordiv__ __getitem__ __iadd__ __iand__ __idiv__ __ifloordiv__
    __ilshift__ __imod__ __imul__ __index__ __int__ __invert__ __ior__ __ipow__
    __irshift__ __isub__ __iter__ __itruediv__ __ixor__ __long__ __lshift__ __matmul__
    __mod__ __mul__ __neg__ __nonzero__ __or__ __pos__ __pow__ __radd__ __rand__
    __rdiv__ __reversed__ __rfloordiv__ __rlshift__ __rmatmul__ __rmod__ __rmul__
    __ror__ __rpow__ __rrshift__ __rshift__ __rsub__ __rtruediv__ __rxor__ __setitem__
    __sub__ __truediv__ __xor__ _addmm_activation _autocast_to_full_precision
    _autocast_to_reduced_precision _conj _conj_physical _is_all_true _is_any_true
    _make_subclass _neg_view _philox_normal_ _philox_randint_ _philox_uniform_ _to_dense
    abs abs_ absolute absolute_ acos acos_ acosh acosh_ add add_ addbmm addbmm_ addcdiv
    addcdiv_ addcmul addcmul_ addmm addmm_ addmv addmv_ addr addr_ adjoint all allclose
    amax amin aminmax angle any arccos arccos_ arccosh arccosh_ arcsin arcsin_ arcsinh
    arcsinh_ arctan arctan2 arctan2_ arctan_ arctanh arctanh_ argmax argmin argsort
    argwhere as_strided as_strided_ as_strided_scatter as_subclass asin asin_ asinh
    asinh_ atan atan2 atan2_ atan_ atanh atanh_ baddbmm baddbmm_ bernoulli bernoulli_
    bfloat16 bincount bitwise_and bitwise_and_ bitwise_left_shift bitwise_left_shift_
    bitwise_not bitwise_not_ bitwise_or bitwise_or_ bitwise_right_shift
    bitwise_right_shift_ bitwise_xor bitwise_xor_ bmm bool broadcast_to byte cauchy_
    cdouble ceil ceil_ cfloat chalf char cholesky cholesky_inverse cholesky_solve chunk
    clamp clamp_ clamp_max clamp_max_ clamp_min clamp_min_ clip clip_ clone conj
    conj_physical conj_physical_ contiguous copy_ copysign copysign_ corrcoef cos cos_
    cosh cosh_ count_nonzero cov cpu cross cuda cummax cummin cumprod cumprod_ cumsum
    cumsum_ data deg2rad deg2rad_ dequantize det detach detach_ diag diag_embed diagflat
    diagonal diagonal_scatter diff digamma digamma_ dist div div_ divide divide_ dot
    double dsplit eq eq_ equal erf erf_ erfc erfc_ erfinv erfinv_ exp exp2 exp2_ exp_
    expand expand_as expm1 expm1_ exponential_ fill_ fill_diagonal_ fix fix_ flatten
    flip fliplr flipud float float_power float_power_ floor floor_ floor_divide
    floor_divide_ fmax fmin fmod fmod_ frac frac_ frexp gather gcd gcd_ ge ge_
    geometric_ geqrf ger grad grad_fn greater greater_ greater_equal
    greater_equal_ gt gt_ half hardshrink hash_tensor heaviside heaviside_ histc
    histogram hsplit hypot hypot_ i0 i0_ igamma igamma_ igammac igammac_ imag index
    index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_put
    index_put_ index_reduce index_reduce_ index_select inner int inverse ipu is_nonzero
    isclose isfinite isinf isnan isneginf isposinf isreal istft item kron kthvalue lcm
    lcm_ ldexp ldexp_ le le_ lerp lerp_ less less_ less_equal less_equal_ lgamma lgamma_
    log log10 log10_ log1p log1p_ log2 log2_ log_ log_normal_ log_softmax logaddexp
    logaddexp2 logcumsumexp logdet logical_and logical_and_ logical_not logical_not_
    logical_or logical_or_ logical_xor logical_xor_ logit logit_ logsumexp long lt lt_
    lu lu_solve mH mT masked_fill masked_fill_ masked_scatter masked_scatter_
    masked_select matmul matrix_exp matrix_power max maximum mean median min minimum mm
    mode moveaxis movedim msort mtia mul mul_ multinomial multiply multiply_ mv mvlgamma
    mvlgamma_ nan_to_num nan_to_num_ nanmean nanmedian nanquantile nansum narrow
    narrow_copy ne ne_ neg neg_ negative negative_ new new_empty new_empty_strided
    new_full new_ones new_tensor new_zeros nextafter nextafter_ nonzero nonzero_static
    norm normal_ not_equal not_equal_ orgqr ormqr outer permute pinverse polygamma
    polygamma_ positive pow pow_ prelu prod put put_ qr quantile rad2deg rad2deg_
    random_ ravel real reciprocal reciprocal_ register_hook relu relu_ remainder
    remainder_ renorm renorm_ repeat repeat_interleave requires_grad requires_grad_
    reshape reshape_as resize resize_ resize_as resize_as_ resolve_conj resolve_neg
    retain_grad roll rot90 round round_ rsqrt rsqrt_ scatter scatter_ scatter_add
    scatter_add_ scatter_reduce scatter_reduce_ select select_scatter set_ sgn sgn_
    short sigmoid sigmoid_ sign sign_ signbit sin sin_ sinc sinc_ sinh sinh_
    slice_inverse slice_scatter slogdet softmax sort split split_with_sizes sqrt sqrt_
    square square_ squeeze squeeze_ std stft sub sub_ subtract subtract_ sum sum_to_size
    svd swapaxes swapaxes_ swapdims swapdims_ t t_ take take_along_dim tan tan_ tanh
    tanh_ tensor_split tile to to_dense tolist topk trace transpose transpose_
    triangular_solve tril tril_ triu triu_ true_divide true_divide_ trunc trunc_ type
    type_as unbind unflatten unfold uniform_ unique unique_consecutive unsafe_chunk
    unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_ var vdot view view_as
    vsplit where xlogy xlogy_ xpu zero_
    """.split())

#: `Tensor` attributes that read only metadata, which the guards check.
METADATA = frozenset("""
    __array_priority__ __dlpack_c_exchange_api__ __dlpack_device__ __len__
    __torch_dispatch__ __torch_function__ _base _fix_weakref _has_grad_dtype_override
    _has_symbolic_sizes_strides _is_view _is_zerotensor _python_dispatch dense_dim
    device dim dim_order dtype element_size get_device is_complex is_conj is_contiguous
    is_cpu is_cuda is_distributed is_floating_point is_inference is_ipu is_leaf is_maia
    is_meta is_mkldnn is_mps is_mtia is_neg is_nested is_quantized is_same_size
    is_signed is_sparse is_sparse_csr is_vulkan is_xla is_xpu itemsize layout name
    nbytes ndim ndimension nelement numel output_nr shape size sparse_dim storage_offset
    stride volatile
    """.split())

#: `Tensor` attributes that expose memory, autograd internals or a non-strided layout.
UNSUPPORTED = frozenset("""
    __array__ __array_wrap__ __cuda_array_interface__ __delitem__ __dlpack__
    __setstate__ _cdata _clear_non_serializable_cached_data _coalesced_
    _dimI _dimV _dtensor__new__ _grad _grad_fn _indices _lazy_clone
    _make_wrapper_subclass _nested_tensor_size _nested_tensor_storage_offsets
    _nested_tensor_strides _nnz _post_accumulate_grad_hooks _reduce_ex_internal
    _rev_view_func_unsafe _sparse_mask_projection _to_sparse _to_sparse_bsc
    _to_sparse_bsr _to_sparse_csc _to_sparse_csr _typed_storage _use_count _values
    _version _view_func _view_func_unsafe apply_ backward ccol_indices coalesce
    col_indices const_data_ptr crow_indices data_ptr eig indices int_repr is_coalesced
    is_pinned is_set_to is_shared lstsq map2_ map_ module_load numpy pin_memory
    q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
    q_zero_point qscheme record_stream register_post_accumulate_grad_hook reinforce
    resize_as_sparse_ retains_grad row_indices share_memory_ smm solve sparse_mask
    sparse_resize_ sparse_resize_and_clear_ sspaddmm storage storage_type symeig
    to_mkldnn to_padded_tensor to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo
    to_sparse_csc to_sparse_csr untyped_storage values
    """.split())

#: The supported attributes of `ctx`.
CONTEXT = frozenset("""
    dirty_tensors input_grad_buffers mark_dirty mark_non_differentiable
    mark_shared_storage materialize_grads maybe_clear_saved_tensors needs_input_grad
    non_differentiable output_grad_dtypes save_for_backward save_for_forward
    saved_for_forward saved_tensors saved_variables set_materialize_grads
    set_output_grad_dtype to_save
    """.split())
UNSUPPORTED_CONTEXT = frozenset("""
    _compiled_autograd_backward_state _compiled_autograd_key
    _get_compiled_autograd_symints _get_user_fn _input_grad_buffers _input_metadata
    _is_pure_view _materialize_non_diff_grads _raw_saved_tensors _register_hook
    _register_hook_dict _sequence_nr _set_sequence_nr apply apply_boxed apply_jvp
    metadata name next_functions register_hook register_prehook requires_grad
    """.split())

#: The supported attributes of `grad_fn`. No `_saved_*` or `_raw_saved_*` name is.
NODE_METADATA = frozenset(["name"])
UNSUPPORTED_NODE = frozenset("""
    __call__ _input_metadata _register_hook_dict _sequence_nr _set_sequence_nr metadata
    next_functions register_hook register_prehook requires_grad
    """.split())

#: `Tensor` attributes that autograd reads. Assigning another value to one raises.
READ_ONLY = frozenset(["_backward_hooks", "grad_dtype"])
