"""PyTorch's OpInfo samples, as the text of calls by a qualified name."""

import functools
import itertools

import torch

from gradsmith.codegen.spec import torch_names
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from tests.codegen.spec.export_table import MODULES


@functools.cache
def list_accepted_names():
    """Every canonical name that resolves to an op or a helper of the built-in specs."""
    catalog = Catalog([], "accepted", DiagnosticEngine())
    names = (f"{module}.{name}" for module in MODULES for name in dir(MODULES[module]))
    return [
        name
        for name in filter(torch_names.is_exported, names)
        if any(
            any(catalog.find_callables(n)) for n in torch_names.list_lookup_names(name)
        )
    ]


@functools.cache
def index_opinfos():
    """Each canonical name -> the OpInfos whose samples it may take."""
    from torch.testing._internal.common_methods_invocations import op_db

    exact, similar = {}, {}
    for opinfo in op_db:
        for name in (opinfo.name, *(alias.name for alias in opinfo.aliases)):
            if name.startswith(("masked.", "sparse.", "torch.ops.")):
                continue
            exact_name = torch_names.find_canonical_name(f"torch.{name}")
            exact.setdefault(exact_name, []).append(opinfo)
            for module in MODULES:
                base_name = name.rpartition(".")[2]
                similar.setdefault(f"{module}.{base_name}", []).append(opinfo)
    return similar | exact


def generate_calls(canonical_name):
    """Yield the text of a call, and the tensors that it names."""
    opinfos = index_opinfos().get(canonical_name, ())
    torch.default_generator.manual_seed(0)
    for opinfo in opinfos:
        supported = opinfo.supported_dtypes("cpu")
        dtypes = (torch.float64, torch.float32, torch.int64, torch.complex128)
        dtype = next((dtype for dtype in dtypes if dtype in supported), None)
        requires_grad = opinfo.supports_autograd and dtype == torch.float64
        if dtype is None:
            continue
        # `sample_inputs` inspects the call stack for each sample, which is slow.
        for sample in opinfo.sample_inputs_func(opinfo, "cpu", dtype, requires_grad):
            tensors = {}
            text = format_call(canonical_name, sample, tensors)
            if all(tensor.layout == torch.strided for tensor in tensors.values()):
                yield text, tensors


def format_call(canonical_name, sample, tensors):
    arguments = [format_value(value, tensors) for value in (sample.input, *sample.args)]
    arguments += [
        f"{keyword}={format_value(value, tensors)}"
        for keyword, value in sample.kwargs.items()
        if keyword not in ("device", "requires_grad")
    ]
    module, _, name = canonical_name.partition(".")
    if module == "Tensor":
        module = arguments.pop(0)
    elif module in torch_names.SUBMODULES:
        module = f"torch.{module}"
    return f"{module}.{name}({', '.join(arguments)})"


def format_value(value, tensors):
    if isinstance(value, torch.Tensor):
        name = f"t{len(tensors)}"
        tensors[name] = value.detach().requires_grad_(value.requires_grad)
        return name
    if isinstance(value, list | tuple):
        elements = map(format_value, value, itertools.repeat(tensors))
        return f"[{', '.join(elements)}]"
    return repr(value)
