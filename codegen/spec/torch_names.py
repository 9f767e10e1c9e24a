"""Which of PyTorch's functions a formula may call by a qualified name, and as what.

A canonical name is `MODULE.NAME`, with a key of `torch_exports.ATEN_BINDINGS` as MODULE.
It is accepted if it binds an ATen op that the specs describe, if opspecs/torch/ defines
the helper `MODULE_NAME`, or if a table below lists it.
"""

from functools import cache

from gradsmith.codegen.spec.torch_exports import ATEN_BINDINGS, OTHER_CALLABLES

#: The prefix in a formula -> the module of the canonical name. Longest prefix first.
MODULE_PREFIXES = {
    "torch.nn.functional.": "F",
    "torch.special.": "special",
    "torch.linalg.": "linalg",
    "torch.fft.": "fft",
    "torch.": "torch",
    "F.": "F",
}
#: The modules `torch.MODULE`, whose ATen ops are called `MODULE_NAME`.
SUBMODULES = ("linalg", "special", "fft")


def _qualify_names(**names_by_module: str) -> frozenset[str]:
    return frozenset(
        f"{module}.{name}"
        for module, names in names_by_module.items()
        for name in names.split()
    )


#: Functions that equal the formula language's built-in of the same name.
FORMULA_BUILTINS = _qualify_names(
    torch="broadcast_shapes conj is_complex is_floating_point numel promote_types",
    Tensor="conj dim is_complex is_floating_point numel size storage_offset stride",
)

_FUNCTIONS_AND_METHODS = """
    argsort broadcast_to chunk clip flatten isfinite max min movedim narrow outer prelu
    repeat_interleave square std unflatten var
"""
#: Functions that equal the helper of the same name in opspecs/aten/.
ATEN_HELPERS = _qualify_names(
    torch=f"""{_FUNCTIONS_AND_METHODS} conv1d conv2d conv3d full_like group_norm imag
        layer_norm max_pool2d ones_like real selu zeros_like""",
    Tensor=f"{_FUNCTIONS_AND_METHODS} contiguous expand_as reshape_as to type_as view_as",
    F="""adaptive_avg_pool2d conv1d conv2d conv3d group_norm layer_norm linear logsigmoid
        prelu softsign tanhshrink""",
    special="expit gammaln ndtr",
)

#: `ALIAS=NAME`: a function of `torch` -> another one with the same signature and result.
_TORCH_ALIASES = """
    absolute=abs arccos=acos arccosh=acosh arcsin=asin arcsinh=asinh arctan=atan
    arctan2=atan2 arctanh=atanh concat=cat conv_transpose2d=conv_transpose1d
    conv_transpose3d=conv_transpose1d divide=div fix=trunc ger=outer greater=gt
    greater_equal=ge less=lt less_equal=le moveaxis=movedim multiply=mul
    native_channel_shuffle=channel_shuffle negative=neg not_equal=ne resolve_conj=positive
    resolve_neg=positive row_stack=vstack subtract=sub swapdims=transpose trapz=trapezoid
    unsafe_chunk=chunk
"""
#: A function -> another function with the same signature and result.
ALIASES = {
    **{
        name: f"torch.{name.partition('.')[2]}"
        for name in _qualify_names(
            Tensor="cholesky istft norm stft unique",
            F="""adaptive_avg_pool1d avg_pool1d bilinear conv1d conv2d conv3d
                conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity
                native_channel_shuffle pdist sigmoid tanh""",
            linalg="matmul",
            special="""digamma erf erfc erfinv exp2 expm1 i0 log1p log_softmax logit
                logsumexp polygamma round sinc softmax xlogy""",
        )
    },
    **{
        f"torch.{alias}": f"torch.{name}"
        for alias, name in (pair.split("=") for pair in _TORCH_ALIASES.split())
    },
    # These apply if `return_indices` is true.
    **{
        f"F.{name}{rank}d": f"F.{name}{rank}d_with_indices"
        for name in ("max_pool", "adaptive_max_pool", "fractional_max_pool")
        for rank in (1, 2, 3)
        if (name, rank) != ("fractional_max_pool", 1)
    },
    "torch.det": "linalg.det",
    "torch.matrix_exp": "linalg.matrix_exp",
    "torch.matrix_power": "linalg.matrix_power",
    "torch.orgqr": "linalg.householder_product",
    "torch.pairwise_distance": "F.pairwise_distance",
    "special.gammainc": "torch.igamma",
    "special.gammaincc": "torch.igammac",
    "special.multigammaln": "torch.mvlgamma",
    "special.psi": "torch.digamma",
}
#: Functions whose parameter `axis` is not NumPy's spelling of `dim`.
FUNCTIONS_WITH_AXIS = ("torch.fake_quantize_per_channel_affine", "torch.segment_reduce")
#: ATen bindings for which only the definition in opspecs/torch/ gives eager's gradient.
_REDEFINED_BINDINGS = ("torch.native_group_norm",)


@cache
def _get_aten_bindings() -> frozenset[str]:
    return _qualify_names(**ATEN_BINDINGS)


@cache
def _get_exports() -> frozenset[str]:
    return _get_aten_bindings() | _qualify_names(**OTHER_CALLABLES)


def is_exported(canonical_name: str) -> bool:
    return canonical_name in _get_exports()


def find_canonical_name(dotted_name: str) -> str | None:
    """The canonical name, or None if `dotted_name` is not a callable of PyTorch."""
    for prefix, module in MODULE_PREFIXES.items():
        if dotted_name.startswith(prefix):
            name = f"{module}.{dotted_name.removeprefix(prefix)}"
            return name if is_exported(name) else None
    return None


def list_lookup_names(canonical_name: str) -> list[str]:
    """The catalog names of the function's overloads, in resolution order."""
    names = [canonical_name]
    is_redefined = canonical_name in _REDEFINED_BINDINGS
    if canonical_name in _get_aten_bindings() and not is_redefined:
        module, _, name = canonical_name.partition(".")
        is_prefixed = module in SUBMODULES
        names.insert(0, f"aten.{module}_{name}" if is_prefixed else f"aten.{name}")
    if canonical_name in ALIASES:
        names += list_lookup_names(ALIASES[canonical_name])
    # A method and a function that bind the same ATen op have the same overloads.
    function_name = canonical_name.replace("Tensor.", "torch.", 1)
    pair = {canonical_name, function_name}
    if len(pair) == 2 and pair <= _get_aten_bindings():
        names += list_lookup_names(function_name)
    return list(dict.fromkeys(names))
