"""Finds the module path and the line of user code that is running."""

import os
import re
import sys
import traceback
from bisect import bisect_right
from operator import itemgetter
from types import CodeType, FrameType

import torch
from torch import fx

from gradsmith import internals, version
from gradsmith.graph.ir.node import NodeProvenance

_PACKAGE_DIRECTORY = os.path.dirname(version.__file__)
LIBRARY_DIRECTORIES = (
    os.path.dirname(torch.__file__) + os.sep,
    _PACKAGE_DIRECTORY + os.sep,
)
_TRACE_LINE = re.compile(r'File "(.+)", line (\d+)')
_DYNAMO_ROOT = re.compile(r"^[LG]\['\w+'\]\.?")
_get_range_start = itemgetter(0)


def is_gradsmith_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE_DIRECTORY + os.sep)


class SourceLocator:
    """Attributes operator calls and errors to user code, outside torch and gradsmith."""

    def __init__(self) -> None:
        #: The dotted path of the module being called.
        self.module = ""
        #: By id, because hashing a code object takes time linear in its size.
        self._line_tables: dict[int, _LineTable] = {}
        self._last_call_site: tuple[object, int, str] | None = None
        self._last_location = NodeProvenance()

    def get_source_location(self) -> NodeProvenance:
        """Return the innermost line of user code on the stack, with the module path."""
        frame: FrameType | None = sys._getframe(2)
        while frame and (code := frame.f_code).co_filename.startswith(
            LIBRARY_DIRECTORIES
        ):
            frame = frame.f_back
        if frame is None:
            return NodeProvenance(self.module)
        table = self._line_tables.get(id(code))
        if table is None:
            table = self._line_tables[id(code)] = _LineTable(frame)
        call_site = table, frame.f_lasti, self.module
        if call_site != self._last_call_site:
            self._last_call_site = call_site
            self._last_location = table.locate_instruction(frame.f_lasti, self.module)
        return self._last_location

    def get_error_location(self, error: BaseException) -> NodeProvenance:
        """Return the innermost line of user code in the traceback of `error`."""
        lines = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_code.co_filename.startswith(LIBRARY_DIRECTORIES)
        ]
        return NodeProvenance("", lines[-1] if lines else None)


class _LineTable:
    """Maps the offsets of a code object to lines. `f_lineno` takes time linear in its size."""

    def __init__(self, frame: FrameType) -> None:
        self._code = frame.f_code
        self._ranges = list(self._code.co_lines())
        self._fx_nodes_by_line: dict[int, fx.Node] = {}
        if self._code.co_filename.startswith("<eval_with_key>"):
            module = frame.f_locals["self"]
            self._fx_nodes_by_line = internals.fx_graphs.index_nodes_by_line(module)

    def locate_instruction(self, offset: int, module: str) -> NodeProvenance:
        """Return the location of `offset`; in a GraphModule, the one its node was traced from."""
        code, ranges = self._code, self._ranges
        line = ranges[bisect_right(ranges, offset, key=_get_range_start) - 1][2]
        line = line or code.co_firstlineno
        if node := self._fx_nodes_by_line.get(line - code.co_firstlineno):
            if stack := node.meta.get("nn_module_stack"):
                module = _DYNAMO_ROOT.sub("", list(stack.values())[-1][0])
            trace_lines = _TRACE_LINE.findall(node.meta.get("stack_trace") or "")
            for filename, trace_line in reversed(trace_lines):
                if not filename.startswith(LIBRARY_DIRECTORIES):
                    return NodeProvenance(module, (filename, int(trace_line)))
        return NodeProvenance(module, (code.co_filename, line))
