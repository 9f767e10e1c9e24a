"""Name resolution in a set of specs, with fallback to the built-in libraries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import override

from gradsmith.codegen.spec.diagnostics import DiagnosticEngine, Source, make_error
from gradsmith.codegen.spec.entries.parser import ParsedFile
from gradsmith.codegen.spec.external_ops import find_external_ops
from gradsmith.codegen.spec.higher_order import promote_gradients
from gradsmith.codegen.spec.model import BackwardOp, Entry, Kernel, Op
from gradsmith.codegen.spec.source_files import (
    TORCH_SET,
    get_fallback_namespaces,
    read_library,
)
from gradsmith.codegen.spec.torch_names import ATEN_HELPERS

#: Every entry of a built-in file starts with this pattern. A test checks that.
_ENTRY_START = re.compile(r"\n- (op|helper|backward_op): *(\w+)")
_ATEN_KERNEL = re.compile(r"func: *aten\.(\w+)")

#: An unparsed entry: its file, and its start and stop offsets.
type _Span = tuple[Source, int, int]


class Catalog:
    """The specs of one package. Names that they do not define resolve in `parent`."""

    def __init__(
        self, sources: Sequence[Source], namespace: str, diagnostics: DiagnosticEngine
    ) -> None:
        self.namespace = namespace
        self.diagnostics = diagnostics
        self.files: list[ParsedFile] = []
        #: The name of each entry that failed to parse -> the value of its `backward`.
        self.invalid_entries: dict[str, str] = {}
        self.ops: dict[str, Op] = {}
        self.backward_ops: dict[str, BackwardOp] = {}
        self._callables: dict[str, list[Op]] = {}
        self._local_entries: set[Entry] = set()
        #: The names looked up since this set was cleared: a cache entry's dependencies.
        self.lookup_log: set[str] = set()
        files = [ParsedFile(source, diagnostics) for source in sources]
        self.external_ops = find_external_ops(
            [entry for file in files for entry in file.entries],
            {name for file in files for name in file.invalid_entries},
        )
        promote_gradients(files, self.external_ops)
        for file in files:
            self.add_file(file)

    def add_file(self, file: ParsedFile) -> None:
        self.files.append(file)
        self.invalid_entries.update(file.invalid_entries)
        self._local_entries.update(file.entries)
        for entry in file.entries:
            with self.diagnostics.collect_errors(entry.name):
                self._index_entry(entry)

    def iter_entries(self) -> Iterator[Entry]:
        return (entry for file in self.files for entry in file.entries)

    def _index_entry(self, entry: Entry) -> None:
        """Add `entry` to the lookup tables. Raise `SpecError` if it is a duplicate."""
        if isinstance(entry, BackwardOp):
            _reject_duplicate(entry, self.backward_ops.setdefault(entry.name, entry))
            return
        assert isinstance(entry, Op)
        if entry.is_helper:
            for overload in self._callables.get(entry.name, ()):
                if overload.signature.inputs == entry.signature.inputs:
                    _reject_duplicate(entry, overload)
        else:
            _reject_duplicate(entry, self.ops.setdefault(entry.name, entry))
        names = [] if entry in self.external_ops else [entry.name]
        if (kernel := entry.kernel) and entry.describes_kernel:
            overload_name = f"aten.{kernel.name}.{kernel.overload or 'default'}"
            for overload in self._callables.get(overload_name, ()):
                _reject_duplicate(entry, overload)
            names = [kernel.name, f"aten.{kernel.name}", overload_name]
        for name in names:
            self._callables.setdefault(name, []).append(entry)

    @cached_property
    def parent(self) -> Catalog | None:
        """The next catalog in resolution order, loaded on first use."""
        for namespace in get_fallback_namespaces(self.namespace):
            library_class = TorchLibrary if namespace == TORCH_SET else Library
            parent = library_class(namespace, self.diagnostics)
            parent.lookup_log = self.lookup_log
            return parent
        return None

    def iter_scopes(self) -> Iterator[Catalog]:
        """Yield this catalog and its ancestors, in resolution order."""
        yield self
        if self.parent is not None:
            yield from self.parent.iter_scopes()

    def register_synthetic_entry(self, entry: Entry) -> None:
        """Make this the defining catalog of an entry that is in no spec file."""
        self._local_entries.add(entry)

    def get_defining_catalog(self, entry: Entry) -> Catalog:
        """Return the catalog that contains `entry`. Its formulas resolve names there."""
        return next(
            scope for scope in self.iter_scopes() if entry in scope._local_entries
        )

    def find_callables(self, name: str) -> Iterator[Op]:
        """Yield the ops and helpers called `name`, in resolution order."""
        self.lookup_log.add(name)
        for scope in self.iter_scopes():
            yield from scope.find_local_callables(name)

    def find_local_callables(self, name: str) -> list[Op]:
        return self._callables.get(name, [])

    def get_callable_names(self) -> set[str]:
        return {
            name
            for scope in self.iter_scopes()
            for name in scope.get_local_callable_names()
        }

    def get_local_callable_names(self) -> set[str]:
        return set(self._callables)

    def find_backward_op(self, name: str) -> BackwardOp | None:
        return self.backward_ops.get(name)

    def get_operator(self, op: Op) -> Kernel:
        """Return the dispatcher operator that a call of `op` runs."""
        if op.python_kernel and "foreign" in op.traits:
            # eager/python_kernel.py defines this operator.
            return Kernel(self.namespace, f"_{op.name}_python_kernel")
        if op.kernel and (op.describes_kernel or "foreign" in op.traits):
            return op.kernel
        return Kernel(self.get_defining_catalog(op).namespace, op.name)

    def get_rule(self, entry: Entry) -> BackwardOp | None:
        """Return the backward op of `entry`, or None if it has none."""
        if entry.backward is None:
            return entry.rule if isinstance(entry, Op) else None
        defining_catalog = self.get_defining_catalog(entry)
        self.lookup_log.add(f"{defining_catalog.namespace}::{entry.backward.value}")
        return defining_catalog.find_backward_op(entry.backward.value)

    def compute_dependency_digest(self, name: str) -> str:
        """Return a digest of the entries that a name from `lookup_log` resolves to."""
        namespace, separator, rule_name = name.partition("::")
        entries: Iterable[Entry | None] = self.find_callables(name)
        if separator:
            entries = (
                scope.find_backward_op(rule_name)
                for scope in self.iter_scopes()
                if scope.namespace == namespace
            )
        return " ".join(entry.digest for entry in entries if entry)

    def get_gradient_chain(self, entry: Entry) -> list[Entry]:
        """Return `entry`, followed by its backward op of each order."""
        chain = [entry]
        while (rule := self.get_rule(chain[-1])) and rule not in chain:
            chain.append(rule)
        return chain


def _reject_duplicate(entry: Entry, first_definition: Entry) -> None:
    if first_definition is not entry:
        raise make_error(
            entry.location,
            f"`{entry.name}` is already defined at {first_definition.location}",
            "rename or remove one of the two",
        )


class Library(Catalog):
    """A built-in set of specs. Each entry is parsed when it is first looked up."""

    def __init__(self, namespace: str, diagnostics: DiagnosticEngine) -> None:
        super().__init__((), namespace, diagnostics)
        self._unparsed_ops: dict[str, list[_Span]] = {}
        self._unparsed_rules: dict[str, list[_Span]] = {}
        for source in read_library(namespace):
            matches = list(_ENTRY_START.finditer(f"\n{source.text}"))
            stops = [*(match.start() for match in matches[1:]), len(source.text)]
            for match, stop in zip(matches, stops, strict=False):
                kind, name = match.groups()
                spans_by_name = self._unparsed_rules
                if kind != "backward_op":
                    spans_by_name = self._unparsed_ops
                    kernel = _ATEN_KERNEL.search(source.text, match.start(), stop)
                    is_overload = kernel and name.startswith(f"{kernel[1]}_")
                    name = kernel[1] if kernel and is_overload else name
                spans_by_name.setdefault(name, []).append((source, match.start(), stop))

    @override
    def find_local_callables(self, name: str) -> list[Op]:
        base_name = name.removeprefix("aten.").split(".")[0]
        self._parse_spans(self._unparsed_ops.pop(base_name, []))
        return super().find_local_callables(name)

    @override
    def get_local_callable_names(self) -> set[str]:
        return super().get_local_callable_names().union(self._unparsed_ops)

    @override
    def find_backward_op(self, name: str) -> BackwardOp | None:
        self._parse_spans(self._unparsed_rules.pop(name, []))
        return super().find_backward_op(name)

    def _parse_spans(self, spans: list[_Span]) -> None:
        for source, start, stop in spans:
            # Leading newlines preserve the entry's line numbers.
            padding = "\n" * source.text.count("\n", 0, start)
            entry_source = replace(source, text=padding + source.text[start:stop])
            self.add_file(ParsedFile(entry_source, self.diagnostics))


class TorchLibrary(Library):
    """Resolves `MODULE.NAME` to the helper `MODULE_NAME`, which no op can shadow."""

    @override
    def find_local_callables(self, name: str) -> list[Op]:
        module, dot, function = name.partition(".")
        if not dot:
            return []
        overloads = super().find_local_callables(f"{module}_{function}")
        if name not in ATEN_HELPERS:
            return overloads
        assert self.parent is not None
        helpers = [
            op for op in self.parent.find_local_callables(function) if op.is_helper
        ]
        return [*helpers, *overloads]

    @override
    def get_local_callable_names(self) -> set[str]:
        return set()
