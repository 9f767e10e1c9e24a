"""Lazy parsing of the built-in specs, and the JSON Schema of spec files."""

import json

import jsonschema
import pytest
import yaml

from gradsmith.cli import main
from gradsmith.codegen.driver.check import check_specs
from gradsmith.codegen.spec.catalog import Catalog, Library
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.json_schema import build_json_schema
from gradsmith.codegen.spec.source_files import (
    LIBRARY_DIRECTORY,
    LIBRARY_SETS,
    read_library,
)
from tests.support.specs import CUBE, write_file


@pytest.mark.parametrize("namespace", LIBRARY_SETS)
def test_lazy_parsing_matches_eager_parsing(namespace):
    eager = Catalog(read_library(namespace), namespace, DiagnosticEngine())
    lazy = Library(namespace, DiagnosticEngine())

    def summarize_entries(entries):
        return [(entry.digest, str(entry.location)) for entry in entries]

    for name in sorted(eager.get_local_callable_names(), reverse=True):
        assert summarize_entries(lazy.find_local_callables(name)) == summarize_entries(
            eager.find_local_callables(name)
        )
    for name, rule in eager.backward_ops.items():
        assert summarize_entries([lazy.find_backward_op(name)]) == summarize_entries(
            [rule]
        )


def test_small_spec_parses_few_library_entries(tmp_path):
    *_, aten = check_specs([write_file(tmp_path, CUBE)]).iter_scopes()
    assert 0 < len(list(aten.iter_entries())) < 30


def test_schema_accepts_builtin_specs(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft7Validator.check_schema(schema)
    for path in [
        *LIBRARY_DIRECTORY.glob("fused/*.yaml"),
        LIBRARY_DIRECTORY / "aten/normalization.yaml",
    ]:
        specs = yaml.load(path.read_text(), yaml.CSafeLoader)
        jsonschema.Draft7Validator(schema).validate(specs)


@pytest.mark.parametrize(
    "entry",
    [{"op": "f", "compsite": ""}, {"op": "f", "autocast": "low"}, {"op": "f g"}, {}],
)
def test_schema_rejects_invalid_entries(entry):
    assert not jsonschema.Draft7Validator(build_json_schema()).is_valid([entry])
