"""The callables that PyTorch exports, by module.

Written by `python -m tests.codegen.spec.export_table`.
"""

#: Bindings of the ATen op of the same name.
ATEN_BINDINGS = {
    "torch": """
        _adaptive_avg_pool2d _adaptive_avg_pool3d _add_batch_dim _add_relu _add_relu_
        _addmm_activation _aminmax _amp_foreach_non_finite_check_and_unscale_
        _amp_update_scale_ _assert_async _assert_scalar _assert_tensor_metadata
        _batch_norm_impl_index _cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half
        _cast_Int _cast_Long _cast_Short _choose_qparams_per_tensor _chunk_cat _coalesce
        _compute_linear_combination _conj _conj_copy _conj_physical
        _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo
        _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _convolution
        _convolution_mode _copy_from _copy_from_and_resize _cslt_compress
        _cslt_sparse_mm _cslt_sparse_mm_search _ctc_loss
        _cudnn_attention_forward_no_dropout_inplace _cudnn_ctc_loss
        _cudnn_init_dropout_state _cudnn_rnn _cudnn_rnn_flatten_weight
        _cufft_clear_plan_cache _cufft_get_plan_cache_max_size
        _cufft_get_plan_cache_size _cufft_set_plan_cache_max_size _cummax_helper
        _cummin_helper _debug_has_internal_overlap _dim_arange _dirichlet_grad
        _dyn_quant_matmul_4bit _dyn_quant_pack_4bit_weight _efficientzerotensor
        _embedding_bag _embedding_bag_forward_only _empty_affine_quantized
        _empty_per_channel_affine_quantized _euclidean_dist
        _fake_quantize_learnable_per_channel_affine
        _fake_quantize_learnable_per_tensor_affine
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fft_c2c _fft_c2r
        _fft_r2c _fill_mem_eff_dropout_mask_ _flash_attention_forward_no_dropout_inplace
        _foobar _foreach_abs _foreach_abs_ _foreach_acos _foreach_acos_ _foreach_add
        _foreach_add_ _foreach_addcdiv _foreach_addcdiv_ _foreach_addcmul
        _foreach_addcmul_ _foreach_asin _foreach_asin_ _foreach_atan _foreach_atan_
        _foreach_ceil _foreach_ceil_ _foreach_clamp_max _foreach_clamp_max_
        _foreach_clamp_min _foreach_clamp_min_ _foreach_clone _foreach_copy_
        _foreach_cos _foreach_cos_ _foreach_cosh _foreach_cosh_ _foreach_div
        _foreach_div_ _foreach_erf _foreach_erf_ _foreach_erfc _foreach_erfc_
        _foreach_exp _foreach_exp_ _foreach_expm1 _foreach_expm1_ _foreach_floor
        _foreach_floor_ _foreach_frac _foreach_frac_ _foreach_lerp _foreach_lerp_
        _foreach_lgamma _foreach_lgamma_ _foreach_log _foreach_log10 _foreach_log10_
        _foreach_log1p _foreach_log1p_ _foreach_log2 _foreach_log2_ _foreach_log_
        _foreach_max _foreach_maximum _foreach_maximum_ _foreach_minimum
        _foreach_minimum_ _foreach_mm _foreach_mul _foreach_mul_ _foreach_neg
        _foreach_neg_ _foreach_norm _foreach_pow _foreach_pow_ _foreach_powsum
        _foreach_reciprocal _foreach_reciprocal_ _foreach_round _foreach_round_
        _foreach_rsqrt _foreach_rsqrt_ _foreach_sigmoid _foreach_sigmoid_ _foreach_sign
        _foreach_sign_ _foreach_sin _foreach_sin_ _foreach_sinh _foreach_sinh_
        _foreach_sqrt _foreach_sqrt_ _foreach_sub _foreach_sub_ _foreach_tan
        _foreach_tan_ _foreach_tanh _foreach_tanh_ _foreach_trunc _foreach_trunc_
        _foreach_zero_ _functional_assert_async _functional_assert_scalar
        _functional_sym_constrain_range _functional_sym_constrain_range_for_size
        _fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_dropout
        _fused_moving_avg_obs_fq_helper _fused_rms_norm _fused_sdp_choice _fused_sgd_
        _fw_primal_copy _grid_sampler_2d_cpu_fallback _grouped_mm
        _has_compatible_shallow_copy_type _histogramdd_bin_edges
        _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _index_put_impl_
        _indices_copy _int_mm _is_all_true _is_any_true _is_zerotensor _lazy_clone
        _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
        _linalg_svd _log_softmax _log_softmax_backward_data _logcumsumexp _lstm_mps
        _lu_with_info _make_dep_token _make_dual _make_dual_copy
        _make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor
        _masked_scale _masked_softmax _mixed_dtypes_linear _mkldnn_reshape
        _mkldnn_transpose _mkldnn_transpose_ _mps_convolution _mps_convolution_transpose
        _native_batch_norm_legit _native_batch_norm_legit_no_training
        _native_multi_head_attention _neg_view _neg_view_copy
        _nested_compute_contiguous_strides_offsets _nested_from_padded
        _nested_from_padded_and_nested_example _nested_from_padded_tensor
        _nested_get_jagged_dummy _nested_get_lengths _nested_get_max_seqlen
        _nested_get_min_seqlen _nested_get_offsets _nested_get_ragged_idx
        _nested_get_values _nested_get_values_copy _nested_tensor_from_mask
        _nested_tensor_from_mask_left_aligned _nested_tensor_from_tensor_list
        _nested_tensor_softmax_with_shape _nested_view_from_buffer
        _nested_view_from_buffer_copy _nested_view_from_jagged
        _nested_view_from_jagged_copy _nnpack_available _nnpack_spatial_convolution
        _pack_padded_sequence _pad_packed_sequence _philox_key_fold_in _philox_key_split
        _philox_normal_ _philox_randint_ _philox_uniform_ _pin_memory _prelu_kernel
        _print _propagate_xla_data _quantize_tensor _quantize_tensor_dual
        _remove_batch_dim _reshape_alias_copy _reshape_from_tensor _resize_output_
        _rowwise_prune _safe_softmax _sample_dirichlet _saturate_weight_to_fp16
        _scaled_addmm _scaled_addmm_ _scaled_dot_product_attention_math
        _scaled_dot_product_attention_math_for_mps _scaled_dot_product_cudnn_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu _scaled_grouped_mm
        _scaled_grouped_mm_v2 _scaled_mm _scaled_mm_v2 _shape_as_tensor
        _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_
        _sobol_engine_scramble_ _softmax _softmax_backward_data _sparse_broadcast_to
        _sparse_broadcast_to_copy _sparse_csr_prod _sparse_csr_sum
        _sparse_log_softmax_backward_data _sparse_semi_structured_addmm
        _sparse_semi_structured_apply _sparse_semi_structured_apply_dense
        _sparse_semi_structured_linear _sparse_semi_structured_mm
        _sparse_semi_structured_tile _sparse_softmax_backward_data _sparse_sparse_matmul
        _sparse_sum _stack _standard_gamma _standard_gamma_grad
        _test_autograd_multiple_dispatch _test_autograd_multiple_dispatch_view
        _test_autograd_multiple_dispatch_view_copy _test_check_tensor
        _test_functorch_fallback _test_parallel_materialize _test_serialization_subcmul
        _to_cpu _to_sparse_semi_structured _transform_bias_rescale_qkv
        _transformer_encoder_layer_fwd _trilinear _triton_multi_head_attention
        _triton_scaled_dot_attention _unique _unique2 _unpack_dual _unsafe_index
        _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate
        _use_cudnn_ctc_loss _use_cudnn_rnn_flatten_weight _use_miopen_ctc_loss
        _validate_compressed_sparse_indices _validate_sparse_bsc_tensor_args
        _validate_sparse_bsr_tensor_args _validate_sparse_compressed_tensor_args
        _validate_sparse_coo_tensor_args _validate_sparse_csc_tensor_args
        _validate_sparse_csr_tensor_args _values_copy _weight_int4pack_mm
        _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros
        _weight_int8pack_mm _weight_norm _weight_norm_interface _wrapped_linear_prepack
        _wrapped_quantized_linear_prepacked abs abs_ absolute acos acos_ acosh acosh_
        adaptive_avg_pool1d adaptive_max_pool1d add addbmm addcdiv addcmul addmm addmv
        addmv_ addr adjoint affine_grid_generator alias_copy all allclose alpha_dropout
        alpha_dropout_ amax amin aminmax angle any arange arccos arccos_ arccosh
        arccosh_ arcsin arcsin_ arcsinh arcsinh_ arctan arctan2 arctan_ arctanh arctanh_
        argmax argmin argsort argwhere as_strided as_strided_ as_strided_copy
        as_strided_scatter as_tensor asin asin_ asinh asinh_ atan atan2 atan_ atanh
        atanh_ avg_pool1d baddbmm bartlett_window batch_norm batch_norm_backward_elemt
        batch_norm_backward_reduce batch_norm_elemt batch_norm_gather_stats
        batch_norm_gather_stats_with_counts batch_norm_stats batch_norm_update_stats
        bernoulli bilinear bincount binomial bitwise_and bitwise_left_shift bitwise_not
        bitwise_or bitwise_right_shift bitwise_xor blackman_window bmm broadcast_to
        bucketize can_cast cat ccol_indices_copy ceil ceil_ celu celu_ channel_shuffle
        cholesky_inverse cholesky_solve choose_qparams_optimized chunk clamp clamp_
        clamp_max clamp_max_ clamp_min clamp_min_ clip clip_ clone col_indices_copy
        column_stack combinations complex concat concatenate conj conj_physical
        conj_physical_ constant_pad_nd conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d conv_transpose3d convolution copysign corrcoef cos cos_ cosh
        cosh_ cosine_similarity count_nonzero cov cross crow_indices_copy
        cudnn_affine_grid_generator cudnn_batch_norm cudnn_convolution
        cudnn_convolution_add_relu cudnn_convolution_relu cudnn_convolution_transpose
        cudnn_grid_sampler cudnn_is_acceptable cummax cummin cumprod cumsum
        cumulative_trapezoid deg2rad deg2rad_ dequantize det detach detach_ detach_copy
        diag diag_embed diagflat diagonal diagonal_copy diagonal_scatter diff digamma
        dist div divide dot dropout dropout_ dsplit dstack embedding embedding_bag
        embedding_renorm_ empty empty_like empty_permuted empty_quantized empty_strided
        eq equal erf erf_ erfc erfc_ erfinv exp exp2 exp2_ exp_ expand_copy expm1 expm1_
        eye fake_quantize_per_channel_affine fake_quantize_per_tensor_affine
        fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation
        fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation
        fbgemm_linear_quantize_weight fbgemm_pack_gemm_matrix_fp16
        fbgemm_pack_quantized_matrix feature_alpha_dropout feature_alpha_dropout_
        feature_dropout feature_dropout_ fill fill_ fix fix_ flatten flip fliplr flipud
        float_power floor floor_ floor_divide fmax fmin fmod frac frac_ frexp
        frobenius_norm from_file full full_like fused_moving_avg_obs_fake_quant gather
        gcd gcd_ ge geqrf ger get_autocast_dtype get_device gradient greater
        greater_equal grid_sampler grid_sampler_2d grid_sampler_3d group_norm gru
        gru_cell gt hamming_window hann_window hardshrink hash_tensor heaviside histc
        histogram histogramdd hsplit hspmm hstack hypot i0 i0_ igamma igammac imag
        index_add index_copy index_fill index_put index_put_ index_reduce index_select
        indices_copy inner instance_norm int_repr inverse is_autocast_cpu_enabled
        is_autocast_enabled is_complex is_conj is_distributed is_floating_point
        is_grad_enabled is_inference is_neg is_nonzero is_same_size is_signed
        is_vulkan_available isclose isfinite isin isinf isnan isneginf isposinf isreal
        istft kaiser_window kron kthvalue layer_norm lcm lcm_ ldexp ldexp_ le lerp less
        less_equal lgamma linspace log log10 log10_ log1p log1p_ log2 log2_ log_
        log_softmax logaddexp logaddexp2 logcumsumexp logdet logical_and logical_not
        logical_or logical_xor logit logit_ logspace logsumexp lstm lstm_cell lt
        lu_solve lu_unpack masked_fill masked_scatter masked_select matmul matrix_exp
        matrix_power max max_pool1d max_pool1d_with_indices max_pool2d max_pool3d
        maximum mean median min minimum miopen_batch_norm miopen_convolution
        miopen_convolution_add_relu miopen_convolution_relu miopen_convolution_transpose
        miopen_ctc_loss miopen_depthwise_convolution miopen_rnn
        mkldnn_adaptive_avg_pool2d mkldnn_convolution mkldnn_linear_backward_weights
        mkldnn_max_pool2d mkldnn_max_pool3d mkldnn_rnn_layer mm mode moveaxis movedim
        msort mul multinomial multiply mv mvlgamma nan_to_num nan_to_num_ nanmean
        nanmedian nanquantile nansum narrow narrow_copy native_batch_norm
        native_channel_shuffle native_dropout native_group_norm native_layer_norm
        native_norm ne neg neg_ negative negative_ nextafter nonzero nonzero_static
        norm_except_dim normal not_equal nuclear_norm numel ones ones_like orgqr ormqr
        outer pairwise_distance pdist permute permute_copy pinverse pixel_shuffle
        pixel_unshuffle poisson poisson_nll_loss polar polygamma positive pow prelu prod
        promote_types put q_per_channel_axis q_per_channel_scales
        q_per_channel_zero_points q_scale q_zero_point quantile quantize_per_channel
        quantize_per_tensor quantize_per_tensor_dynamic quantized_batch_norm
        quantized_gru_cell quantized_lstm_cell quantized_max_pool1d quantized_max_pool2d
        quantized_max_pool3d quantized_rnn_relu_cell quantized_rnn_tanh_cell rad2deg
        rad2deg_ rand rand_like randint randint_like randn randn_like randperm range
        ravel real reciprocal reciprocal_ relu relu_ remainder renorm repeat_interleave
        reshape resize_as_ resize_as_sparse_ resolve_conj resolve_neg result_type
        rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell roll rot90 round round_
        row_indices_copy row_stack rrelu rrelu_ rsqrt rsqrt_ rsub scalar_tensor scatter
        scatter_add scatter_reduce searchsorted segment_reduce select select_copy
        select_scatter selu selu_ sgn sigmoid sigmoid_ sign signbit sin sin_ sinc sinc_
        sinh sinh_ slice_copy slice_inverse slice_scatter slogdet smm softmax sort
        sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor
        sparse_csc_tensor sparse_csr_tensor split_copy split_with_sizes
        split_with_sizes_copy sqrt sqrt_ square square_ squeeze squeeze_copy sspaddmm
        stack std std_mean sub subtract sum svd swapaxes swapdims sym_constrain_range
        sym_constrain_range_for_size t t_copy take take_along_dim tan tan_ tanh tanh_
        tensor tensor_split threshold threshold_ tile topk trace transpose
        transpose_copy trapezoid trapz triangular_solve tril tril_indices triu
        triu_indices true_divide trunc trunc_ unbind unbind_copy unflatten unfold_copy
        unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_copy
        values_copy vander var var_mean vdot view_as_complex view_as_complex_copy
        view_as_real view_as_real_copy view_copy vsplit vstack wait where xlogy xlogy_
        zero_ zeros zeros_like
    """,
    "F": """
        adaptive_avg_pool1d avg_pool1d avg_pool2d avg_pool3d bilinear celu_
        channel_shuffle conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
        conv_transpose3d cosine_similarity elu_ gelu hardshrink hardtanh_ leaky_relu_
        linear native_channel_shuffle one_hot pairwise_distance pdist pixel_shuffle
        pixel_unshuffle prelu relu_ rrelu_ scaled_dot_product_attention selu_ softplus
        softshrink threshold_
    """,
    "linalg": """
        _powsum cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh
        householder_product inv inv_ex ldl_factor ldl_factor_ex ldl_solve lstsq lu
        lu_factor lu_factor_ex lu_solve matmul matrix_exp matrix_norm matrix_power
        matrix_rank matrix_sqrth multi_dot norm pinv polar qr slogdet solve solve_ex
        solve_triangular svd svdvals tensorinv tensorsolve vander vecdot vector_norm
    """,
    "special": """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t
        chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w digamma
        entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln
        hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l
        legendre_polynomial_p log1p log_ndtr log_softmax logit logsumexp
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
        multigammaln ndtr ndtri polygamma psi round scaled_modified_bessel_k0
        scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
        shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
        shifted_chebyshev_polynomial_w sinc softmax spherical_bessel_j0 xlog1py xlogy
        zeta
    """,
    "fft": """
        fft fft2 fftfreq fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft
        ihfft2 ihfftn irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn
    """,
    "Tensor": """
        _addmm_activation _autocast_to_full_precision _autocast_to_reduced_precision
        _coalesced_ _conj _conj_physical _dimI _dimV _indices _is_all_true _is_any_true
        _is_zerotensor _lazy_clone _neg_view _nested_tensor_size
        _nested_tensor_storage_offsets _nested_tensor_strides _nnz _philox_normal_
        _philox_randint_ _philox_uniform_ _sparse_mask_projection _to_dense _to_sparse
        _to_sparse_bsc _to_sparse_bsr _to_sparse_csc _to_sparse_csr _values abs abs_
        absolute absolute_ acos acos_ acosh acosh_ add add_ addbmm addbmm_ addcdiv
        addcdiv_ addcmul addcmul_ addmm addmm_ addmv addmv_ addr addr_ adjoint all
        allclose amax amin aminmax angle any arccos arccos_ arccosh arccosh_ arcsin
        arcsin_ arcsinh arcsinh_ arctan arctan2 arctan2_ arctan_ arctanh arctanh_ argmax
        argmin argsort argwhere as_strided as_strided_ as_strided_scatter asin asin_
        asinh asinh_ atan atan2 atan2_ atan_ atanh atanh_ baddbmm baddbmm_ bernoulli
        bernoulli_ bincount bitwise_and bitwise_and_ bitwise_left_shift
        bitwise_left_shift_ bitwise_not bitwise_not_ bitwise_or bitwise_or_
        bitwise_right_shift bitwise_right_shift_ bitwise_xor bitwise_xor_ bmm
        broadcast_to cauchy_ ccol_indices ceil ceil_ chalf cholesky_inverse
        cholesky_solve chunk clamp clamp_ clamp_max clamp_max_ clamp_min clamp_min_ clip
        clip_ clone coalesce col_indices conj conj_physical conj_physical_ contiguous
        copy_ copysign copysign_ corrcoef cos cos_ cosh cosh_ count_nonzero cov cpu
        cross crow_indices cuda cummax cummin cumprod cumprod_ cumsum cumsum_ deg2rad
        deg2rad_ dense_dim dequantize det detach detach_ diag diag_embed diagflat
        diagonal diagonal_scatter diff digamma digamma_ dim dist div div_ divide divide_
        dot dsplit element_size eq eq_ equal erf erf_ erfc erfc_ erfinv erfinv_ exp exp2
        exp2_ exp_ expand expand_as expm1 expm1_ exponential_ fill_ fill_diagonal_ fix
        fix_ flatten flip fliplr flipud float_power float_power_ floor floor_
        floor_divide floor_divide_ fmax fmin fmod fmod_ frac frac_ frexp gather gcd gcd_
        ge ge_ geometric_ geqrf ger get_device greater greater_ greater_equal
        greater_equal_ gt gt_ hardshrink hash_tensor heaviside heaviside_ histc
        histogram hsplit hypot hypot_ i0 i0_ igamma igamma_ igammac igammac_ index_add
        index_add_ index_copy index_copy_ index_fill index_fill_ index_put index_put_
        index_reduce index_reduce_ index_select indices inner int_repr inverse
        is_coalesced is_complex is_conj is_contiguous is_distributed is_floating_point
        is_inference is_neg is_nonzero is_pinned is_same_size is_set_to is_signed
        isclose isfinite isinf isnan isneginf isposinf isreal item kron kthvalue lcm
        lcm_ ldexp ldexp_ le le_ lerp lerp_ less less_ less_equal less_equal_ lgamma
        lgamma_ log log10 log10_ log1p log1p_ log2 log2_ log_ log_normal_ log_softmax
        logaddexp logaddexp2 logcumsumexp logdet logical_and logical_and_ logical_not
        logical_not_ logical_or logical_or_ logical_xor logical_xor_ logit logit_
        logsumexp lt lt_ lu_solve masked_fill masked_fill_ masked_scatter
        masked_scatter_ masked_select matmul matrix_exp matrix_power max maximum mean
        median min minimum mm mode moveaxis movedim msort mul mul_ multinomial multiply
        multiply_ mv mvlgamma mvlgamma_ nan_to_num nan_to_num_ nanmean nanmedian
        nanquantile nansum narrow narrow_copy ne ne_ neg neg_ negative negative_
        new_empty new_empty_strided new_full new_ones new_zeros nextafter nextafter_
        nonzero nonzero_static normal_ not_equal not_equal_ numel orgqr ormqr outer
        permute pin_memory pinverse polygamma_ positive pow pow_ prelu prod put put_
        q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
        q_zero_point qscheme quantile rad2deg rad2deg_ random_ ravel reciprocal
        reciprocal_ record_stream relu relu_ remainder remainder_ renorm renorm_ repeat
        repeat_interleave requires_grad_ reshape reshape_as resize_ resize_as_
        resize_as_sparse_ resolve_conj resolve_neg retain_grad roll rot90 round round_
        row_indices rsqrt rsqrt_ scatter scatter_ scatter_add scatter_add_
        scatter_reduce scatter_reduce_ select select_scatter set_ sgn sgn_ sigmoid
        sigmoid_ sign sign_ signbit sin sin_ sinc sinc_ sinh sinh_ size slice_inverse
        slice_scatter slogdet smm softmax sort sparse_dim sparse_mask sparse_resize_
        sparse_resize_and_clear_ split_with_sizes sqrt sqrt_ square square_ squeeze
        squeeze_ sspaddmm std storage_offset stride sub sub_ subtract subtract_ sum
        sum_to_size svd swapaxes swapaxes_ swapdims swapdims_ t t_ take take_along_dim
        tan tan_ tanh tanh_ tensor_split tile to to_dense to_mkldnn to_padded_tensor
        to_sparse to_sparse_bsc to_sparse_bsr to_sparse_csc to_sparse_csr topk trace
        transpose transpose_ triangular_solve tril tril_ triu triu_ true_divide
        true_divide_ trunc trunc_ type_as unbind unfold uniform_ unsafe_chunk
        unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_ values var vdot view
        view_as vsplit xlogy xlogy_ zero_
    """,
}
#: All other callables.
OTHER_CALLABLES = {
    "torch": """
        AcceleratorError AggregationType AliasDb AnyType Argument ArgumentSpec AwaitType
        BFloat16Storage BFloat16Tensor BenchmarkConfig BenchmarkExecutionStats Block
        BoolStorage BoolTensor BoolType BufferDict ByteStorage ByteTensor CallStack
        Capsule CharStorage CharTensor ClassType Code CompilationUnit
        CompleteArgumentSpec ComplexDoubleStorage ComplexFloatStorage ComplexType
        ConcreteModuleType ConcreteModuleTypeBuilder DeepCopyMemoTable
        DeserializationStorageContext DeviceObjType DictType DisableTorchFunction
        DisableTorchFunctionSubclass DispatchKey DispatchKeySet DoubleStorage
        DoubleTensor EnumType ErrorReport Event ExcludeDispatchKeyGuard ExecutionPlan
        FatalError FileCheck FloatStorage FloatTensor FloatType FunctionSchema Future
        FutureType Generator GradScaler Gradient Graph GraphExecutorState HalfStorage
        HalfTensor IODescriptor InferredType IntStorage IntTensor IntType InterfaceType
        JITException ListType LiteScriptModule LockingLogger LoggerBase LongStorage
        LongTensor ModuleDict Node NoneType NoopLogger NumberType OperatorInfo
        OptionalType OutOfMemoryError ParameterDict PyObjectType PyTorchFileReader
        PyTorchFileWriter QInt32Storage QInt8Storage QUInt2x4Storage QUInt4x2Storage
        QUInt8Storage RRefType ScriptClass ScriptClassFunction ScriptDict
        ScriptDictIterator ScriptDictKeyIterator ScriptFunction ScriptList
        ScriptListIterator ScriptMethod ScriptModule ScriptModuleSerializer ScriptObject
        ScriptObjectProperty SerializationStorageContext ShortStorage ShortTensor Size
        StaticModule Storage StorageBase Stream StreamObjType StringType SymBool
        SymBoolType SymFloat SymInt SymIntType Tag Tensor TensorType ThroughputBenchmark
        TracingState TupleType Type TypedStorage UnionType UntypedStorage Use Value _Any
        _Callable _LiteralString _ModuleType _Never _ParamSpec _Self _Sequence
        _SymTypingMagic _SymTypingMagicAlsoBool _SymTypingMagicBitwise
        _TorchCompileAOTInductorWrapper _TorchCompileInductorWrapper
        _TorchCompileWrapper _TritonLibrary _TypeAlias _TypeGuard _TypeIs _TypeVar
        _as_tensor_fullprec _assert _check _check_index _check_is_size
        _check_not_implemented _check_tensor_all _check_tensor_all_with _check_type
        _check_value _check_with _constrain_as_size _deprecated _disable_dynamo
        _disable_functionalization _enable_functionalization _freeze_functional_tensor
        _from_blob _from_functional_tensor
        _functionalize_are_all_mutations_hidden_from_autograd
        _functionalize_are_all_mutations_under_no_grad_or_inference_mode
        _functionalize_commit_update _functionalize_enable_reapply_views
        _functionalize_get_storage_size _functionalize_has_data_mutation
        _functionalize_has_metadata_mutation
        _functionalize_inductor_storage_resized_counter
        _functionalize_is_multi_output_view _functionalize_is_symbolic
        _functionalize_mark_mutation_hidden_from_autograd
        _functionalize_mark_storage_changed _functionalize_mutation_counter
        _functionalize_replace _functionalize_storage_changed_counter
        _functionalize_sync _functionalize_unsafe_set
        _functionalize_was_inductor_storage_resized _functionalize_was_shallow_copy_data
        _functionalize_was_storage_changed _get_cuda_dep_paths _get_origin
        _import_device_backends _import_dotted_name _initExtension
        _is_device_backend_autoload_enabled _is_functional_tensor
        _is_functional_tensor_base _load_global_deps _mirror_autograd_meta_to _overload
        _preload_cuda_deps _preload_cuda_lib _register_device_module
        _running_with_deploy _segment_reduce _sym_acos _sym_asin _sym_atan _sym_cos
        _sym_cosh _sym_log2 _sym_sin _sym_sinh _sym_sqrt _sym_tan _sym_tanh _sync
        _to_functional_tensor _warn_typed_storage_removal
        are_deterministic_algorithms_enabled asarray atleast_1d atleast_2d atleast_3d
        autocast autocast_decrement_nesting autocast_increment_nesting
        binary_cross_entropy_with_logits block_diag broadcast_shapes broadcast_tensors
        cartesian_prod cdist chain_matmul cholesky classproperty clear_autocast_cache
        compile compiled_with_cxx11_abi cond cosine_embedding_loss ctc_loss device dsmm
        dtype eig einsum enable_grad finfo fork from_dlpack from_numpy frombuffer
        get_autocast_cpu_dtype get_autocast_gpu_dtype get_autocast_ipu_dtype
        get_autocast_xla_dtype get_default_device get_default_dtype
        get_deterministic_debug_mode get_device_module get_file_path
        get_float32_matmul_precision get_num_interop_threads get_num_threads
        get_rng_state hinge_embedding_loss hsmm iinfo import_ir_module
        import_ir_module_from_buffer inference_mode init_num_threads initial_seed
        is_anomaly_check_nan_enabled is_anomaly_enabled is_autocast_cache_enabled
        is_autocast_ipu_enabled is_autocast_xla_enabled
        is_deterministic_algorithms_warn_only_enabled is_inference_mode_enabled
        is_storage is_tensor is_warn_always_enabled kl_div layout load lobpcg lstsq lu
        manual_seed margin_ranking_loss matrix_rank memory_format
        merge_type_from_type_comment meshgrid no_grad norm parse_ir parse_schema
        parse_type_comment pca_lowrank prepare_multiprocessing_environment
        profiler_allow_cudagraph_cupti_lazy_reinit_cuda12 qr qscheme quantized_gru
        quantized_lstm saddmm save seed set_anomaly_enabled set_autocast_cache_enabled
        set_autocast_cpu_dtype set_autocast_cpu_enabled set_autocast_dtype
        set_autocast_enabled set_autocast_gpu_dtype set_autocast_ipu_dtype
        set_autocast_ipu_enabled set_autocast_xla_dtype set_autocast_xla_enabled
        set_default_device set_default_dtype set_default_tensor_type
        set_deterministic_debug_mode set_float32_matmul_precision set_flush_denormal
        set_grad_enabled set_num_interop_threads set_num_threads set_printoptions
        set_rng_state set_warn_always solve split spmm stft svd_lowrank sym_float
        sym_fresh_size sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum symeig
        tensordot thread_safe_generator to_dlpack triplet_margin_loss typename
        unify_type_list unique unique_consecutive unravel_index
        use_deterministic_algorithms vmap while_loop
    """,
    "F": """
        Callable DType Optional ScalingAlgorithm ScalingType SwizzleType Tensor _Any
        _adaptive_max_pool1d _adaptive_max_pool2d _adaptive_max_pool3d _add_docstr
        _canonical_mask _check_key_padding_mask _check_unpool_output_size
        _enum_list_as_int_list _expand_single_value _fractional_max_pool2d
        _fractional_max_pool3d _get_softmax_dim _in_projection _in_projection_packed
        _is_integer _jit_unused _linear_cross_entropy_chunked_applies _list_or_empty
        _list_with_default _max_pool1d _max_pool2d _max_pool3d _mha_shape_check
        _no_grad_embedding_renorm_ _none_or_dtype _overload _pair _single _sym_int
        _threshold _triple _unpool_output_size _verify_batch_size _verify_spatial_size
        adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool1d_with_indices adaptive_max_pool2d
        adaptive_max_pool2d_with_indices adaptive_max_pool3d
        adaptive_max_pool3d_with_indices affine_grid alpha_dropout assert_int_or_pair
        batch_norm binary_cross_entropy binary_cross_entropy_with_logits
        boolean_dispatch celu cosine_embedding_loss cross_entropy ctc_loss dropout
        dropout1d dropout2d dropout3d elu embedding embedding_bag feature_alpha_dropout
        fold fractional_max_pool2d fractional_max_pool2d_with_indices
        fractional_max_pool3d fractional_max_pool3d_with_indices gaussian_nll_loss glu
        grid_sample group_norm grouped_mm gumbel_softmax handle_torch_function
        hardsigmoid hardswish hardtanh has_torch_function has_torch_function_unary
        has_torch_function_variadic hinge_embedding_loss huber_loss instance_norm
        interpolate kl_div l1_loss layer_norm leaky_relu linear_cross_entropy
        local_response_norm log_softmax logsigmoid lp_pool1d lp_pool2d lp_pool3d
        margin_ranking_loss max_pool1d max_pool1d_with_indices max_pool2d
        max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool1d
        max_unpool2d max_unpool3d mish mse_loss multi_head_attention_forward
        multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
        normalize pad poisson_nll_loss quantize_tensor quantize_tensor_dual relu relu6
        rms_norm rrelu scaled_addmm scaled_addmm_ scaled_grouped_mm scaled_mm selu
        sigmoid silu smooth_l1_loss soft_margin_loss softmax softmin softsign tanh
        tanhshrink threshold triplet_margin_loss triplet_margin_with_distance_loss
        unfold upsample upsample_bilinear upsample_nearest
    """,
    "linalg": """
        LinAlgError _add_docstr
    """,
    "special": """
        Tensor _add_docstr
    """,
    "fft": """
        Tensor _add_docstr
    """,
    "Tensor": """
        _clear_non_serializable_cached_data _dtensor__new__ _fix_weakref _is_view
        _make_subclass _make_wrapper_subclass _reduce_ex_internal _rev_view_func_unsafe
        _typed_storage _use_count _view_func _view_func_unsafe apply_ as_subclass
        backward bfloat16 bool byte cdouble cfloat char cholesky const_data_ptr data_ptr
        dim_order double eig float half index int ipu is_shared istft long lstsq lu
        map2_ map_ module_load mtia ndimension nelement new new_tensor norm numpy
        polygamma qr register_hook register_post_accumulate_grad_hook reinforce resize
        resize_as share_memory_ short solve split stft storage storage_type symeig
        to_sparse_coo tolist type unflatten unique unique_consecutive untyped_storage
        where xpu
    """,
}
