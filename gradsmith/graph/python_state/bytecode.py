"""Extracts from a code object the names through which it can access Python state."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from dis import get_instructions, opmap, opname
from functools import lru_cache
from types import CodeType

_APPEND_METHODS = ("append", "extend")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_TENSOR_CLASS_NAMES = ("Tensor", "Parameter")
_FORMAT_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*\})")
_SKIPPED_OPCODES = frozenset((opmap["CACHE"], opmap["NOP"]))
_EXTENDED_ARG = opmap["EXTENDED_ARG"]
_SINGLE_VALUE_LOADS = frozenset(
    ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW")
)

#: The byte offset, the name of the opcode, and its argument.
type Instruction = tuple[int, str, int]


@dataclass
class NameUses:
    """The names that code uses in one kind of scope, by type of access."""

    loaded: set[str] = field(default_factory=set)
    #: Loaded only to call `append` or `extend`, which does not read the elements.
    appended: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)


@dataclass
class CodeNames:
    attributes: NameUses = field(default_factory=NameUses)
    globals: NameUses = field(default_factory=NameUses)
    cells: NameUses = field(default_factory=NameUses)
    #: The attributes in expressions such as `torch.nn.functional.relu`.
    global_attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    #: The offsets of the calls whose second argument is a string constant.
    constant_name_calls: set[int] = field(default_factory=set)


@lru_cache(maxsize=4096)
def find_names(code: CodeType) -> CodeNames:
    """String constants count as attribute names, since `getattr` may receive them."""
    names = CodeNames()
    names.attributes.loaded.update(_iterate_identifiers(code.co_consts))
    cell_names = [
        *code.co_varnames,
        *(name for name in code.co_cellvars if name not in code.co_varnames),
        *code.co_freevars,
    ]
    instructions = list(_decode_instructions(code))
    is_global_chain = False
    for index, (offset, operation, argument) in enumerate(instructions):
        if is_global_chain and operation == "LOAD_ATTR":
            names.global_attributes.add(code.co_names[argument >> 1])
        else:
            is_global_chain = operation == "LOAD_GLOBAL"
        match operation:
            case "LOAD_ATTR":
                uses, name = names.attributes, code.co_names[argument >> 1]
            case "LOAD_SUPER_ATTR":
                uses, name = names.attributes, code.co_names[argument >> 2]
            case "LOAD_GLOBAL":
                uses, name = names.globals, code.co_names[argument >> 1]
            case "STORE_ATTR" | "DELETE_ATTR" | "IMPORT_FROM":
                uses, name = names.attributes, code.co_names[argument]
            case "STORE_GLOBAL" | "DELETE_GLOBAL" | "LOAD_NAME":
                uses, name = names.globals, code.co_names[argument]
            case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
                uses, name = names.cells, cell_names[argument]
            case "IMPORT_NAME":
                names.imports.update(code.co_names)
                continue
            case "CALL" if _has_constant_name(code, instructions, index):
                names.constant_name_calls.add(offset)
                continue
            case _:
                continue
        _, next_operation, next_argument = instructions[index + 1]
        if (
            operation == "LOAD_ATTR"
            and name == "grad"
            and _loads_grad_function(code, instructions[index - 1])
        ):
            continue
        if operation.startswith("STORE"):
            uses.stored.add(name)
        elif (
            next_operation == "LOAD_ATTR"
            and code.co_names[next_argument >> 1] in _APPEND_METHODS
        ):
            uses.appended.add(name)
        else:
            uses.loaded.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function shares these cells
            names.cells.loaded.update(constant.co_freevars)
    return names


def compares_with_tensor_class(code: CodeType, call_offset: int) -> bool:
    """Whether the line of a call names `Tensor` or `Parameter`, and has a comparison."""
    instructions = list(get_instructions(code))
    line_number = next(x.line_number for x in instructions if x.offset == call_offset)
    line = [x for x in instructions if x.line_number == line_number]
    return any(x.opname in _COMPARISONS for x in line) and any(
        x.opname.startswith("LOAD") and x.argval in _TENSOR_CLASS_NAMES for x in line
    )


def _decode_instructions(code: CodeType) -> Iterator[Instruction]:
    """Decode `code` about ten times faster than `dis.get_instructions`."""
    bytecode, high_bits = code.co_code, 0
    for index, opcode in enumerate(bytecode[::2]):
        if opcode not in _SKIPPED_OPCODES:
            argument = high_bits | bytecode[2 * index + 1]
            high_bits = argument << 8 if opcode == _EXTENDED_ARG else 0
            if opcode != _EXTENDED_ARG:
                yield 2 * index, opname[opcode], argument


def _loads_grad_function(code: CodeType, previous: Instruction) -> bool:
    """Tell `torch.autograd.grad` from `tensor.grad`, which changes on every step."""
    _, operation, argument = previous
    is_named_load = operation in ("LOAD_ATTR", "LOAD_GLOBAL")
    return is_named_load and code.co_names[argument >> 1] in ("autograd", "func")


def _has_constant_name(
    code: CodeType, instructions: list[Instruction], call_index: int
) -> bool:
    """Match `f(x, "name")` and `f(x, "name", default)`."""
    argument_count = instructions[call_index][2]
    if argument_count == 3 and instructions[call_index - 1][1] in _SINGLE_VALUE_LOADS:
        call_index -= 1
    elif argument_count != 2:
        return False
    _, operation, argument = instructions[call_index - 1]
    return operation == "LOAD_CONST" and isinstance(code.co_consts[argument], str)


def _iterate_identifiers(
    constants: tuple[object, ...] | frozenset[object],
) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _iterate_identifiers(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, str) and "{" in constant:
            yield from _FORMAT_ATTRIBUTE.findall(constant)
