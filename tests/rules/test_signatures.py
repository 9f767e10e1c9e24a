"""Every ATen signature in the specs equals the op's schema in PyTorch."""

import re

import torch

from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import read_library

ENUMERATIONS = {
    "ScalarType": {4: "int64", 6: "float32"},
    "MemoryFormat": {0: "contiguous_format", 1: "preserve_format"},
    "Layout": {0: "strided"},
}


def format_type(torch_type):
    text = str(torch_type).replace("number", "Scalar").replace("SymInt", "int")
    if match := re.fullmatch(r"(List|Optional)\[(.*)\]", text):
        return format_type(match[2]) + ("[]" if match[1] == "List" else "?")
    return text


def get_default(argument):
    value, torch_type = argument.default_value, format_type(argument.real_type).rstrip(
        "?"
    )
    if torch_type in ENUMERATIONS and value is not None:
        return ENUMERATIONS[torch_type][value]
    return tuple(value) if isinstance(value, list) else value


def describe_schema(schema):
    inputs = [
        (
            "x" if parameter.name == "self" else parameter.name,
            format_type(parameter.real_type),
            parameter.kwarg_only,
            parameter.has_default_value(),
            get_default(parameter),
        )
        for parameter in schema.arguments
    ]
    return inputs, [format_type(output.real_type) for output in schema.returns]


def describe_signature(signature):
    inputs = [
        (
            parameter.name,
            str(parameter.type),
            parameter.keyword_only,
            parameter.has_default,
            parameter.default,
        )
        for parameter in signature.inputs
    ]
    # A schema cannot express that an output may be undefined.
    return inputs, [str(output.type.required) for output in signature.outputs]


def test_signatures_match_the_schemas():
    catalog = Catalog(
        read_library("gradsmith_aten"), "gradsmith_aten", DiagnosticEngine()
    )
    actual, expected = {}, {}
    for name, op in catalog.ops.items():
        packet = getattr(getattr(torch.ops, op.kernel.namespace), op.kernel.name)
        expected[name] = describe_schema(
            getattr(packet, op.kernel.overload or "default")._schema
        )
        actual[name] = describe_signature(op.signature)
    assert len(actual) > 500
    assert actual == expected
