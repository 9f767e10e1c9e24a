"""Equivalent spellings of a spec file, and files that exceed the limits."""

import ast

import pytest

from gradsmith.cli import main
from gradsmith.codegen.driver.generate import generate_package
from gradsmith.codegen.spec.source_files import MAX_FILE_BYTES
from tests.support.specs import (
    SQUARE,
    collect_diagnostics,
    format_op_spec,
    generate_files,
    read_files,
    write_file,
)

CANONICAL = """\
- op: on
  description: Größe, 大小
  args: (Tensor x, Tensor v, Tensor w, float eps = 1e-5, str mode = "no")
  optional: v, w
  composite: |
    y = x * eps
    for step in range(2):
        if step:
            y = y * x
    out = y if w is None else y * w

- op: off
  description: no
  args: (Tensor x, Tensor v, Tensor w, float eps = 1e-5, str mode = "no")
  composite: out = round(x)
  backward: no

- backward_op: no
  surrogate: true
  composite: x_grad = out_grad
"""
ARGS = '(Tensor x, Tensor v, Tensor w, float eps = 1e-5, str mode = "no")'
VARIANTS = {
    "CRLF": CANONICAL.replace("\n", "\r\n"),
    "CR": CANONICAL.replace("\n", "\r"),
    "tabs in a formula": CANONICAL.replace(" " * 12, "    \t\t").replace(
        " " * 8, "    \t"
    ),
    "narrow formula": CANONICAL.replace(" " * 8, " " * 6).replace(" " * 10, " " * 7),
    "wide formula": CANONICAL.replace("    ", " " * 7),
    "byte-order mark": "\ufeff" + CANONICAL,
    "space before colon": CANONICAL.replace(": ", " : "),
    "comments": "# Top.\n" + CANONICAL.replace("v, w\n", "v, w  # Both.\n  # Next.\n"),
    "markers": f"%YAML 1.1\n---\n{CANONICAL}...\n",
    "documents": "---\n---\n" + CANONICAL.replace("\n\n", "\n---\n") + "---\n",
    "anchors": CANONICAL.replace(ARGS, f"&args {ARGS[:-1]} )", 1).replace(
        ARGS, "*args"
    ),
    "merge": CANONICAL.replace("surrogate: true", "<<: {surrogate: true}"),
    "list": CANONICAL.replace("v, w\n", "[v, w]\n"),
    "block list": CANONICAL.replace(" v, w\n", "\n    - v\n    - w\n"),
    "list of args": CANONICAL.replace(ARGS, f"[{ARGS[1:-1]}]"),
    "folded args": CANONICAL.replace(", float", ",\n    float"),
    "yes": CANONICAL.replace("true", "Yes"),
    "C++ spellings": CANONICAL.replace("float eps = 1e-5", "double eps=1.0e-5f"),
    "quoted number": CANONICAL.replace("1e-5", '"1e-5"'),
    "no final newline": CANONICAL.rstrip(),
    "trailing spaces": CANONICAL.replace("w\n", "w  \n", 1),
    "empty keys": CANONICAL + "  optional:\n  invoke: null\n-\n",
    "indented": "".join(f"  {line}" for line in CANONICAL.splitlines(True)),
    "format": "- format: 1\n" + CANONICAL,
}


@pytest.fixture(scope="module")
def canonical_files(tmp_path_factory):
    return generate_files(tmp_path_factory.mktemp("canonical_files"), CANONICAL)


@pytest.mark.parametrize("name", VARIANTS)
def test_yaml_variant_generates_the_canonical_output(tmp_path, canonical_files, name):
    assert generate_files(tmp_path, VARIANTS[name]) == canonical_files


def test_yaml_scalars_are_not_coerced(canonical_files):
    text = canonical_files["__init__.py"].decode()
    assert "def on(" in text and "def off(" in text
    assert 'eps: float = 1e-05,\n    mode: str = "no"' in text
    assert '"""no"""' in text and "Größe, 大小" in text


def test_spec_directory_may_contain_spaces_and_empty_files(tmp_path, canonical_files):
    directory = tmp_path / "my specs"
    for name, text in {
        "ops.yml": CANONICAL,
        "empty.yaml": "",
        "a b/c.YAML": "# Soon.",
    }.items():
        write_file(directory, text, name)
    write_file(directory, "- [", ".hidden/backup.yaml")
    generate_package([directory], directory / "pkg")
    actual = read_files(directory / "pkg")
    # The manifest's digests cover the spec file's name.
    actual["gradsmith.json"] = canonical_files["gradsmith.json"]
    assert {
        n: text.replace(b"ops.yml", b"ops.yaml") for n, text in actual.items()
    } == canonical_files


def test_non_utf8_file_is_reported(tmp_path, capsys):
    assert (
        main(["check", str(write_file(tmp_path, CANONICAL[:30].encode("latin-1")))])
        == 1
    )
    assert "ops.yaml:2:1: error: the file is not UTF-8" in capsys.readouterr().err


def test_user_text_is_escaped_in_every_target(tmp_path):
    text = 'a """ b \\ */ {{ 7*7 }} <script> [x](y) `c` %s \u2028 ??/\n#include <no>\\'
    quoted = text.encode("unicode_escape").decode().replace('"', '\\"')
    args = f"(Tensor x, str s = {text!a})".replace("'", "''")
    spec = format_op_spec("out = x", f"'{args}'", extra=f'  description: "{quoted}"\n')
    files = {
        name: code.decode() for name, code in generate_files(tmp_path, spec).items()
    }
    function = ast.parse(files["__init__.py"]).body[-1]
    assert ast.get_docstring(function) == text
    assert function.args.defaults[0].value == text
    lines = [line for line in files["cpp/ops/f.h"].splitlines() if "<no>" in line]
    assert lines == ["// #include <no>"]
    assert "\\<script\\> \\[x\\](y)" in files["README.md"]


def format_alias_bomb(levels):
    lines = (f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(levels))
    return "- &a0 x\n" + "".join(lines)


OVERSIZED_SPECS = {
    "aliases expanded": format_alias_bomb(12),
    "32 levels": "[" * 100 + "]" * 100,
    "levels deep": "- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)),
    "nested": format_op_spec("out = " + "(" * 5000 + "x" + ")" * 5000),
    "too deeply": format_op_spec("out = " + "-" * 50_000 + "x"),
    "not a value": format_op_spec(
        "out = x", f"(Tensor x, int n = {'(' * 5000}1{')' * 5000})"
    ),
    "longer than 100000": format_op_spec("out = x\n" * 20_000),
    "more than 256": format_op_spec(
        "out = x", f"({', '.join(f'int n{n}' for n in range(257))})"
    ),
    "longer than 100 ": format_op_spec("out = x", f"(Tensor {'x' * 101})"),
    "chain or nest": format_op_spec("out = " + "-" * 5000 + "x"),
    "too many conditions": format_op_spec(
        "x = -x + x\n" * 400
        + "".join(f"x = x if w{n} is None else x * w{n}\n" for n in range(20))
        + "out = x",
        f"(Tensor x, {', '.join(f'Tensor? w{n}' for n in range(20))})",
    ),
}


@pytest.mark.parametrize("message", OVERSIZED_SPECS)
def test_spec_exceeding_a_limit_is_rejected(tmp_path, message):
    (diagnostic,) = collect_diagnostics(tmp_path, OVERSIZED_SPECS[message])
    assert message in diagnostic.message


def test_oversized_file_is_rejected_before_reading(tmp_path, capsys):
    with write_file(tmp_path, SQUARE).open("ab") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert main(["check", str(tmp_path)]) == 1
    assert "larger than 16 MiB" in capsys.readouterr().err


def test_diagnostic_count_is_limited(tmp_path, capsys):
    assert main(["check", str(write_file(tmp_path, "- word\n" * 5000))]) == 1
    assert "stopped after 1000 diagnostics" in capsys.readouterr().err
