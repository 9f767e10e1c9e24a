"""Formats generated code with black and clang-format, which are imported on first use."""

import functools
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gradsmith.codegen.driver.parallel import map_in_parallel
from gradsmith.filesystem import compute_digest

#: The pinned versions. They are stated here so that an upgrade changes the digest of
#: this module, which invalidates all previously formatted code.
FORMATTER_VERSIONS = {"black": "26.12.0", "clang-format": "23.1.8"}

_CPP_STYLE = (
    "{BasedOnStyle: Google, ColumnLimit: 100, AllowShortFunctionsOnASingleLine: Inline,"
    " DerivePointerAlignment: false, ReflowComments: false, Standard: c++20,"
    # Each of these options would add a pass over the input.
    " SortIncludes: Never, SortUsingDeclarations: Never, FixNamespaceComments: false}"
)
_CPP_SEPARATOR = "\n\nint gradsmith_separator;\n\n"
_KEY_LENGTH = 12
#: Less Python than this does not amortize a worker process and its import of black.
_MIN_CHARACTERS_PER_WORKER = 15_000


class Snippet(NamedTuple):
    """Unformatted top-level definitions, and the template that rendered them."""

    template: str
    text: str

    @property
    def is_python(self) -> bool:
        return self.template.endswith(".py")

    def compute_key(self) -> str:
        """Return a digest of everything that determines the formatted code."""
        digest = compute_digest(_compute_module_digest(), self.template, self.text)
        return digest[:_KEY_LENGTH]


@functools.cache
def _compute_module_digest() -> str:
    return compute_digest(Path(__file__).read_text("utf-8"))


def format_snippets(
    snippets: Iterable[Snippet], previous_code: Mapping[str, str]
) -> dict[Snippet, str]:
    """Map each snippet to its formatted code.

    A snippet whose key is in `previous_code` is not formatted again.
    """
    formatted_code, pending = {}, []
    for snippet in dict.fromkeys(snippets):
        if (code := previous_code.get(snippet.compute_key())) is None:
            pending.append(snippet)
        else:
            formatted_code[snippet] = code
    # The batches are strided, so sorting balances each language across them.
    pending.sort(key=lambda snippet: (snippet.is_python, len(snippet.text)))
    python_size = sum(len(snippet.text) for snippet in pending if snippet.is_python)
    max_workers = python_size // _MIN_CHARACTERS_PER_WORKER
    for batch in map_in_parallel(_format_batch, pending, max_workers):
        formatted_code |= batch
    return formatted_code


def _format_batch(snippets: Sequence[Snippet]) -> dict[Snippet, str]:
    formatted_code: dict[Snippet, str] = {}
    for is_python, format_texts in ((True, format_python), (False, format_cpp)):
        if group := [snippet for snippet in snippets if snippet.is_python == is_python]:
            texts = format_texts([snippet.text for snippet in group])
            formatted_code.update(zip(group, texts, strict=True))
    return formatted_code


def format_python(texts: Sequence[str]) -> list[str]:
    """Format each of `texts` with black, and strip the surrounding whitespace."""
    import black
    from black.mode import TargetVersion

    mode = black.Mode({TargetVersion.PY312})
    return [black.format_str(text, mode=mode).strip() for text in texts]


def format_cpp(texts: Sequence[str]) -> list[str]:
    """Format all `texts` in one clang-format process, and strip each result."""
    import clang_format

    executable = clang_format.get_executable("clang-format")
    output = subprocess.run(
        [executable, f"--style={_CPP_STYLE}", "--assume-filename=generated.cpp"],
        input=_CPP_SEPARATOR.join(text.strip() for text in texts),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    ).stdout
    return [text.strip() for text in output.split(_CPP_SEPARATOR)]
