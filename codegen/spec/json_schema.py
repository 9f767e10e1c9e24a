"""A JSON Schema of spec files, for completion in editors."""

from typing import Any

from gradsmith.codegen.spec import keys
from gradsmith.codegen.spec.signature_parser import NAME

type Schema = dict[str, Any]


def _make_object_schema(properties: Schema, *required_keys: str) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required_keys),
        "additionalProperties": False,
    }


_STRING_LIST = {"type": ["string", "array"], "items": {"type": "string"}}
_HINT_PROPERTIES = dict.fromkeys((*keys.TENSOR_HINTS, *keys.ATTRIBUTE_HINTS), True)
_KERNEL_PROPERTIES = dict.fromkeys(keys.KERNEL_KEYS, True) | {
    "func": _STRING_LIST,
    "python": False,
}
_PYTHON_KERNEL_PROPERTIES = {
    "python": {"type": "string", "pattern": f"^{keys.PYTHON_FUNCTION_PATTERN}$"}
}
_VALUE_SCHEMAS: dict[str, Schema] = {
    "name": {"type": "string", "pattern": f"^{NAME.removesuffix('+')}$"},
    "text": {"type": "string"},
    "list": _STRING_LIST,
    "bool": {"enum": [True, False, *keys.TRUE_LITERALS, *keys.FALSE_LITERALS]},
    "order": {"type": "integer", "minimum": 1, "maximum": 9},
    "kernel": {
        "anyOf": [
            _make_object_schema(_KERNEL_PROPERTIES, "func"),
            _make_object_schema(_PYTHON_KERNEL_PROPERTIES, "python"),
            {"type": "string"},
        ]
    },
    "hints": {
        "type": "object",
        "additionalProperties": _make_object_schema(_HINT_PROPERTIES),
    },
    "any": {},
}


def build_json_schema() -> Schema:
    """Return a draft-07 schema that accepts one entry or a list of entries."""
    definitions = {
        kind: _make_object_schema(
            {name: _make_key_schema(key) for name, key in valid_keys.items()}, kind
        )
        for kind, valid_keys in keys.KEYS.items()
    }
    definitions["format"] = _make_object_schema(
        {"format": {"const": keys.SPEC_FORMAT}}, "format"
    )
    entry_schema = {
        "anyOf": [{"$ref": f"#/definitions/{kind}"} for kind in definitions]
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"gradsmith spec, format {keys.SPEC_FORMAT}",
        "anyOf": [{"type": ["array", "null"], "items": entry_schema}, entry_schema],
        "definitions": definitions,
    }


def _make_key_schema(key: keys.Key) -> Schema:
    syntax = key.syntax
    schema = (
        _VALUE_SCHEMAS[syntax] if isinstance(syntax, str) else {"enum": list(syntax)}
    )
    return {"description": key.description, **schema}
