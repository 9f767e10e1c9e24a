"""Renders the Jinja templates."""

from functools import cache
from typing import Any, override

import jinja2
from jinja2.bccache import Bucket

from gradsmith import templates
from gradsmith.codegen.targets import op_metadata
from gradsmith.codegen.targets.cpp.printer import format_comment, format_string
from gradsmith.codegen.targets.python.printer import format_docstring
from gradsmith.filesystem import (
    get_cache_directory,
    read_cache_entry,
    write_cache_entry,
)


class _TemplateCache(jinja2.BytecodeCache):
    """A bytecode cache with checksums. Jinja's own would execute corrupt bytecode."""

    @override
    def load_bytecode(self, bucket: Bucket) -> None:
        if content := read_cache_entry(get_cache_directory("templates") / bucket.key):
            bucket.bytecode_from_string(content)

    @override
    def dump_bytecode(self, bucket: Bucket) -> None:
        path = get_cache_directory("templates") / bucket.key
        write_cache_entry(path, bucket.bytecode_to_string())


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates.__path__[0]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        bytecode_cache=_TemplateCache(),
    )
    environment.filters.update(
        python=repr,
        docstring=format_docstring,
        cpp=format_string,
        cpp_comment=format_comment,
        markdown=op_metadata.escape_markdown,
        code_span=op_metadata.format_code_span,
        code_block=op_metadata.format_code_block,
    )
    return environment


def render_template(template: str, **variables: Any) -> str:
    """Render the file templates/`template`.j2 with `variables`."""
    return _get_environment().get_template(f"{template}.j2").render(variables)
