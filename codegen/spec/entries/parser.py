"""Parses the entries of one spec file into the model."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from gradsmith.codegen.spec import keys, types
from gradsmith.codegen.spec.diagnostics import (
    Diagnostic,
    DiagnosticEngine,
    Source,
    Text,
    find_closest_name,
    format_name_list,
    make_error,
    suggest_choice,
)
from gradsmith.codegen.spec.entries import value_parser
from gradsmith.codegen.spec.entries.paddle_keys import check_paddle_keys
from gradsmith.codegen.spec.entries.value_parser import (
    join_list,
    parse_bool,
    parse_identifier,
    parse_text,
)
from gradsmith.codegen.spec.entries.verify_hints import parse_hints
from gradsmith.codegen.spec.model import Argument, BackwardOp, Entry, Op, Signature
from gradsmith.codegen.spec.signature_parser import (
    parse_call,
    parse_forward,
    parse_inputs,
    parse_outputs,
)
from gradsmith.codegen.spec.yaml_tree import (
    MappingNode,
    YamlNode,
    get_items,
    read_documents,
    strip_locations,
)

type Arguments = tuple[Argument, ...]


class ParsedFile:
    """The entries of a file. Errors are added to `diagnostics`, not raised."""

    def __init__(self, source: Source, diagnostics: DiagnosticEngine) -> None:
        self.source = source
        self.entries: list[Entry] = []
        #: The name of each entry that failed to parse -> the value of its `backward`.
        self.invalid_entries: dict[str, str] = {}
        #: False if an error left the name of some entry unknown.
        self.is_complete = False
        with diagnostics.collect_errors():
            documents = read_documents(source, diagnostics)
            self.is_complete = self._add_documents(documents, diagnostics)

    def _add_documents(
        self, documents: list[YamlNode], diagnostics: DiagnosticEngine
    ) -> bool:
        """Parse all entries. Return whether each one's name could be parsed."""
        is_complete = True
        for document in documents:
            for node in get_items(document):
                with diagnostics.collect_errors():
                    self._add_entry(node, diagnostics)
                    continue
                is_complete = False
        return is_complete

    def _add_entry(self, node: YamlNode, diagnostics: DiagnosticEngine) -> None:
        if _is_null(node):
            return
        if isinstance(node, MappingNode) and list(node.fields) == ["format"]:
            _check_format(node.fields["format"][1])
            return
        parser = _EntryParser(node, diagnostics)
        if entry := parser.parse_entry():
            self.entries.append(entry)
        else:
            backward = parser.parse_key("backward", parse_identifier)
            self.invalid_entries[parser.name] = backward.value if backward else ""


def _is_null(node: YamlNode) -> bool:
    return isinstance(node, Text) and node.value in keys.NULL_LITERALS


def _check_format(version: YamlNode) -> None:
    if strip_locations(version) != str(keys.SPEC_FORMAT):
        raise make_error(
            version.location,
            f"this gradsmith reads spec format {keys.SPEC_FORMAT} only",
            "upgrade gradsmith",
        )


class _EntryParser:
    """Parses one entry. The constructor raises `SpecError` if it has no valid name."""

    def __init__(self, node: YamlNode, diagnostics: DiagnosticEngine) -> None:
        fix = "start each entry with `- op:`, `- backward_op:` or `- helper:`"
        if not isinstance(node, MappingNode):
            raise make_error(node.location, "expected an entry", fix)
        self.fields = {
            keys.LEGACY_KINDS.get(key, key): field for key, field in node.fields.items()
        }
        kinds = [key for key in self.fields if key in keys.KINDS]
        if not kinds:
            raise make_error(node.location, "this entry has no name", fix)
        if len(kinds) > 1:
            message = f"this entry has several kinds: {format_name_list(kinds)}"
            raise make_error(node.location, message, fix)
        self.node, self.diagnostics, self.kind = node, diagnostics, kinds[0]
        self.name = parse_identifier(self.fields[self.kind][1]).value
        self.has_errors = False

    def parse_key[T](self, key: str, parse: Callable[[YamlNode], T]) -> T | None:
        """Apply `parse` to the value of `key`.

        Return None if the value is absent, null or invalid. An error is recorded instead
        of raised, so that the remaining keys are still checked.
        """
        if key not in self.fields:
            return None
        node = self.fields[key][1]
        if _is_null(node) and key != "description":
            return None
        with self.diagnostics.collect_errors(self.name):
            return parse(node)
        self.has_errors = True
        return None

    def parse_argument_names(
        self, key: str, arguments: Collection[Argument] | None
    ) -> tuple[str, ...]:
        """Parse a list of names from `arguments`, or any names if that is None."""

        def parse_names(node: YamlNode) -> tuple[str, ...]:
            valid_names = [argument.name for argument in arguments or ()]
            names = value_parser.parse_list(node)
            for name in names:
                if arguments is not None and name not in valid_names:
                    raise make_error(
                        value_parser.locate_element(name, node),
                        f"`{key}` names `{name[:80]}`, which this entry does not have",
                        suggest_choice(name, valid_names),
                    )
            return tuple(names)

        return self.parse_key(key, parse_names) or ()

    def check_keys(self) -> None:
        """Report unknown keys, and correct misspelled ones to avoid follow-on errors."""
        valid_keys = keys.KEYS[self.kind]
        for key in [key for key in self.fields if key not in valid_keys]:
            text, value = self.fields.pop(key)
            other_kinds = [kind for kind in keys.KINDS if key in keys.KEYS[kind]]
            fix = f"the valid keys are {format_name_list(sorted(valid_keys))}"
            if other_kinds:
                fix = f"it belongs in an entry of kind {format_name_list(other_kinds)}"
            elif closest_key := find_closest_name(key, valid_keys):
                fix = f"did you mean `{closest_key}`?"
                self.fields.setdefault(closest_key, (text, value))
            message = f"unknown key `{key[:80]}`"
            self.diagnostics.add(Diagnostic(text.location, message, fix, self.name))

    def parse_entry(self) -> Entry | None:
        """Return the entry, or None if one of its values is invalid."""
        self.check_keys()
        inputs = self.parse_key("args", lambda node: parse_inputs(join_list(node)))
        outputs = self.parse_key("output", lambda node: parse_outputs(join_list(node)))
        if self.has_errors:
            return None
        description = self.parse_key("description", parse_text)
        content = repr((self.node.location.source.name, strip_locations(self.node)))
        common_fields: dict[str, Any] = {
            "name": self.name,
            "location": self.fields[self.kind][1].location,
            "digest": hashlib.sha256(content.encode()).hexdigest()[:16],
            "description": description.value.strip() if description else "",
            "composite": self.parse_key("composite", parse_text),
            "invoke": self.parse_key("invoke", parse_text),
            "backward": self.parse_key("backward", parse_identifier),
            "kernel": self.parse_key("kernel", value_parser.parse_kernel),
            "fields": self.fields,
        }
        for diagnostic in check_paddle_keys(self.fields, inputs, outputs):
            self.diagnostics.add(replace(diagnostic, entry=self.name))
        is_backward = self.kind == keys.BACKWARD_OP
        build_entry = self.build_backward_op if is_backward else self.build_op
        entry = build_entry(inputs, outputs, common_fields)
        return None if self.has_errors else entry

    def build_op(
        self,
        inputs: Arguments | None,
        outputs: Arguments | None,
        common_fields: dict[str, Any],
    ) -> Entry:
        if inputs is None:
            location = common_fields["location"]
            fix = "add a line such as `args: (Tensor x)`"
            self.diagnostics.add(
                Diagnostic(location, "missing key `args`", fix, self.name)
            )
            self.has_errors, inputs = True, ()
        outputs = outputs or (Argument("out", types.TENSOR),)
        arguments = (*inputs, *outputs)
        optional_names = self.parse_argument_names("optional", arguments)
        signature = Signature(
            _mark_optional(inputs, optional_names),
            _mark_optional(outputs, optional_names),
        )
        return Op(
            signature=signature,
            is_helper=self.kind == keys.HELPER,
            intermediates=self.parse_argument_names("intermediate", outputs),
            non_differentiable=self.parse_argument_names(
                "non_differentiable", arguments
            ),
            traits=self.parse_key("traits", value_parser.parse_traits) or frozenset(),
            autocast=self.parse_key(
                "autocast",
                lambda node: value_parser.parse_choice(node, keys.AUTOCAST_POLICIES),
            ),
            hints=self.parse_key("verify", lambda node: parse_hints(node, signature))
            or (),
            **common_fields,
        )

    def build_backward_op(
        self,
        inputs: Arguments | None,
        outputs: Arguments | None,
        common_fields: dict[str, Any],
    ) -> Entry:
        forward = self.parse_key(
            "forward", lambda node: parse_forward(parse_text(node))
        )
        arguments = None if inputs is None else (*inputs, *(outputs or ()))
        optional_names = self.parse_argument_names("optional", arguments)
        kernel, composite = common_fields["kernel"], common_fields["composite"]
        is_callable = kernel and kernel.namespace and not common_fields["invoke"]
        if kernel and kernel.python_function:
            # `promote_gradients` moves this kernel to an op with the same signature.
            if inputs is None or outputs is None:
                message = (
                    "a backward op with a `python` kernel must declare its signature"
                )
                fix = "add `args`, which the function receives, and `output`, which it returns"
                location = self.fields["kernel"][0].location
                self.diagnostics.add(Diagnostic(location, message, fix, self.name))
                self.has_errors = True
        elif is_callable and inputs is not None:
            call = f"{kernel}({', '.join(argument.name for argument in inputs)})"
            common_fields["invoke"] = Text(call, self.fields["kernel"][0].location)
        hand_written = composite and parse_call(composite)
        if hand_written and hand_written.name == "unsupported":
            hand_written = None
        return BackwardOp(
            forward_name=forward[0] if forward else None,
            forward=forward[1] if forward else None,
            inputs=None if inputs is None else _mark_optional(inputs, optional_names),
            outputs=(
                None if outputs is None else _mark_optional(outputs, optional_names)
            ),
            optional=optional_names,
            intermediates=self.parse_argument_names("intermediate", outputs),
            hand_written=hand_written,
            no_need_buffer=self.parse_argument_names("no_need_buffer", inputs),
            surrogate=bool(self.parse_key("surrogate", parse_bool)),
            supports_complex=bool(self.parse_key("complex", parse_bool)),
            max_order=self.parse_key("max_order", value_parser.parse_order),
            **common_fields,
        )


def _mark_optional(arguments: Arguments, optional_names: Collection[str]) -> Arguments:
    return tuple(
        (
            replace(argument, type=types.make_optional(argument.type))
            if argument.name in optional_names
            else argument
        )
        for argument in arguments
    )
