"""Names that are reserved in generated Python or C++."""

import keyword
import re


def split_names(text: str) -> frozenset[str]:
    """Return the set of whitespace-separated names in `text`."""
    return frozenset(text.split())


CPP_KEYWORDS = split_names("""
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast
    consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires return short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true
    try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t
    while xor xor_eq errno linux unix stdin stdout stderr assert complex
""")

#: Attributes of a generated package and of its `torch.ops` namespace.
_PACKAGE_NAMES = (
    *("backend", "python", "rules", "name"),
    *("torch", "math", "Tensor", "Sequence", "annotations"),
)
#: Keywords of PyTorch's schema parser, other than Python's.
_SCHEMA_KEYWORDS = ("Ellipsis", "NoneType")
#: Names in scope where generated code declares the hand-written rules.
_RULE_MODULE_NAMES = ("annotations", "torch", "list", "hand_written", "rt", "at", "std")


def can_name_argument(name: str) -> bool:
    return not (keyword.iskeyword(name) or name in _SCHEMA_KEYWORDS or name[0] == "_")


def can_name_op(name: str) -> bool:
    return can_name_argument(name) and name not in _PACKAGE_NAMES


def can_name_rule(name: str) -> bool:
    is_reserved = keyword.iskeyword(name) or name in (
        *CPP_KEYWORDS,
        *_RULE_MODULE_NAMES,
    )
    return not is_reserved and re.fullmatch(r"[a-z][a-z0-9_]*", name) is not None
