"""Reads and writes each kind of mutable Python object as a mapping."""

import gc
import io
import pickle
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from operator import is_
from typing import Any, ClassVar

import torch

type Contents = dict[Any, Any]
#: An accessor and a key, or the path of a value that cannot be reassigned.
type Location = tuple[StateAccessor, Any] | str
type Property = tuple[Callable[[], Any], Callable[[Any], Any]]

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
#: Keys that are left out of a dotted path.
_IMPLICIT_KEYS = frozenset(("_modules", "_parameters", "_buffers", "cell_contents"))


class StateAccessor:
    """Accesses a dict. Subclasses give other objects the same interface."""

    __slots__ = ("target", "location", "before", "is_read", "_path")
    #: The source of a guard's lookup of key `{1}` in `{0}`, which is `target`.
    lookup: ClassVar[str] = "{0}[{1}]"

    def __init__(self, target: Any, location: Location) -> None:
        self.target, self.location = target, location
        #: The contents before the model ran.
        self.before = self.read()
        #: Whether the model may have read every entry.
        self.is_read = False
        self._path: str | None = None

    def read(self) -> Contents:
        target = self.target
        if type(target) is dict:
            return target.copy()
        return dict(self._get_base().items(target)) if dict.__len__(target) else {}

    def write(self, updates: Contents) -> None:
        """Assign each value of `updates`, and delete the keys whose value is ABSENT."""
        base = self._get_base()  # the model has already run a subclass's own methods
        for key, value in updates.items():
            if value is not ABSENT:
                base.__setitem__(self.target, key, value)
            elif base.__contains__(self.target, key):
                base.__delitem__(self.target, key)

    def replace(self, contents: Contents) -> None:
        """Make the entries, and their order, those of `contents`."""
        self._get_base().clear(self.target)
        self.write(contents)

    def is_modified(self) -> bool:
        before, after = self.before, self.read()
        if not before:
            return bool(after)
        return not (
            len(before) == len(after)
            and all(map(is_, before.values(), after.values(), strict=True))
            and (
                type(self) is SequenceAccessor
                or all(map(is_, before, after, strict=True))
            )
        )

    def get_backing_dict(self) -> Contents | None:
        """Return the dict that stores the entries, or None if they are stored otherwise."""
        is_item_lookup = self.lookup in (
            StateAccessor.lookup,
            DictSubclassAccessor.lookup,
        )
        return self.target if is_item_lookup and isinstance(self.target, dict) else None

    def _get_base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict

    def get_path(self, key: Any = ABSENT) -> str:
        if (path := self._path) is None:
            path = self._path = format_location(self.location)
        if key is ABSENT or (isinstance(key, str) and key in _IMPLICIT_KEYS):
            return path
        name = str(key) if isinstance(key, (str, int)) else f"<{type(key).__name__}>"
        return f"{path}.{name}" if path else name


class DictSubclassAccessor(StateAccessor):
    __slots__ = ()
    lookup = "dict.__getitem__({0}, {1})"


class NamespaceAccessor(StateAccessor):
    """The `__dict__` of an instance, of which the model reads the names in its code."""

    __slots__ = ("owner", "owner_class")

    def __init__(self, target: Any, location: Location, owner: Any) -> None:
        super().__init__(target, location)
        self.owner, self.owner_class = owner, type(owner)

    def replace(self, contents: Contents) -> None:
        current = self.read()
        self.write(
            dict.fromkeys(current.keys() - contents.keys(), ABSENT)
            | {k: v for k, v in contents.items() if current.get(k, ABSENT) is not v}
        )


class ClassAccessor(NamespaceAccessor):
    __slots__ = ()

    def read(self) -> Contents:
        contents: Contents = self.target.copy()
        return contents

    def get_backing_dict(self) -> Contents:
        contents: Contents = gc.get_referents(self.target)[0]  # of the mapping proxy
        return contents

    def write(self, updates: Contents) -> None:
        for key, value in updates.items():
            if value is not ABSENT:
                type.__setattr__(self.owner, key, value)
            elif key in self.target:
                type.__delattr__(self.owner, key)


class GlobalsAccessor(NamespaceAccessor):
    """The globals of a Python module. `owner` is None until code uses the module itself."""

    __slots__ = ("loaded_names", "used_names")

    def __init__(self, target: Any, location: Location) -> None:
        super().__init__(target, location, None)
        self.loaded_names: set[str] = set()
        self.used_names: set[str] = set()


class AttributeAccessor(NamespaceAccessor):
    """Attributes that are stored outside `__dict__`: slots, a cell's contents, defaults."""

    __slots__ = ("names",)
    lookup = "get_attribute({0}, {1})"

    def __init__(self, target: Any, location: Location, names: Collection[str]) -> None:
        self.names = names
        super().__init__(target, location, target)

    def read(self) -> Contents:
        return {name: get_attribute(self.target, name) for name in self.names}

    def write(self, updates: Contents) -> None:
        for key, value in updates.items():
            if value is not ABSENT:
                object.__setattr__(self.target, key, value)
            elif get_attribute(self.target, key) is not ABSENT:
                object.__delattr__(self.target, key)


class CellAccessor(AttributeAccessor):
    __slots__ = ()
    lookup = "getattr({0}, {1})"


class ItemSubsetAccessor(AttributeAccessor):
    """Some entries of a dict, for guards only."""

    __slots__ = ()
    lookup = StateAccessor.lookup

    def read(self) -> Contents:
        return {name: self.target.get(name, ABSENT) for name in self.names}


class SequenceAccessor(StateAccessor):
    """A list or a deque."""

    __slots__ = ()

    def read(self) -> Contents:
        return dict(enumerate(self.target))

    def write(self, updates: Contents) -> None:
        for index, value in updates.items():
            self.target[index] = value

    def replace(self, contents: Contents) -> None:
        self.target.clear()
        self.target.extend(contents.values())


class SetAccessor(StateAccessor):
    __slots__ = ()

    def read(self) -> Contents:
        return dict.fromkeys(self.target)

    def replace(self, contents: Contents) -> None:
        self.target.clear()
        self.target.update(contents)


class PropertyAccessor(StateAccessor):
    """Native state. `target` maps each key to its getter and its setter."""

    __slots__ = ()
    lookup = "{0}[{1}][0]()"

    def read(self) -> Contents:
        return {key: get_value() for key, (get_value, _) in self.target.items()}

    def write(self, updates: Contents) -> None:
        for key, value in updates.items():
            if value is not ABSENT:
                self.target[key][1](value)

    def replace(self, contents: Contents) -> None:
        self.write(contents)


def format_location(location: Location) -> str:
    return location if isinstance(location, str) else location[0].get_path(location[1])


def get_attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return ABSENT


def make_attribute_property(owner: Any, name: str) -> Property:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def make_pickled_property(get_state: Any, set_state: Any) -> Property:
    """Bytes are immutable and comparable, which the state itself may not be."""
    return lambda: pickle.dumps(get_state()), lambda data: set_state(pickle.loads(data))


def find_native_state(value: Any) -> Property | None:
    """Return the getter and setter of a generator, an array or a context variable."""
    if isinstance(value, ContextVar):
        return partial(value.get, ABSENT), value.set
    if isinstance(value, random.Random):
        if isinstance(value, random.SystemRandom):
            return None
        return make_pickled_property(value.getstate, value.setstate)
    if isinstance(value, (io.StringIO, io.BytesIO)) and not value.closed:
        return lambda: (value.getvalue(), value.tell()), partial(_write_stream, value)
    kind = type(value)
    if kind.__module__.startswith("numpy.random"):
        if hasattr(kind, "get_state"):
            return make_pickled_property(value.get_state, value.set_state)
        if hasattr(
            bit_generator := getattr(value, "bit_generator", value), "random_raw"
        ):
            return make_pickled_property(
                *make_attribute_property(bit_generator, "state")
            )
    elif hasattr(kind, "__buffer__") and hasattr(kind, "__setitem__"):
        if hasattr(kind, "__array_finalize__"):
            return partial(_read_array, value), partial(_write_array, value)
        return partial(bytes, value), partial(_write_buffer, value)
    return None


def _read_array(array: Any) -> tuple[Any, ...]:
    # The bytes of an object array are pointers, so its elements are kept instead.
    data = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
    return array.shape, array.dtype.str, data


def _write_array(array: Any, state: tuple[Any, ...]) -> None:
    shape, _, data = state
    if isinstance(data, bytes):
        array[...] = type(array)(shape, array.dtype, data)
    else:
        array.flat[:] = data


def _write_stream(stream: Any, state: tuple[Any, int]) -> None:
    contents, position = state
    stream.seek(0)
    stream.truncate()
    stream.write(contents)
    stream.seek(position)


def _write_buffer(buffer: Any, data: bytes) -> None:
    if isinstance(buffer, bytearray):
        buffer[:] = data
    else:
        memoryview(buffer).cast("B")[:] = data


def get_global_generators() -> dict[str, Any]:
    functions: dict[str, Any] = {"random": random.getstate}
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        functions["numpy.random"] = numpy_random.get_state
    return {name: method.__self__ for name, method in functions.items()}


def get_backend_flags(names: Collection[str]) -> dict[str, Property]:
    """Return the flags of `torch.backends` that code which loads `names` can read."""
    backends = torch.backends
    owners = {
        "cudnn": backends.cudnn,
        "mkldnn": backends.mkldnn,
        "matmul": backends.cuda.matmul,
    }
    return {
        f"{owner_name}.{flag}": make_attribute_property(owner, flag)
        for owner_name, owner in owners.items()
        for flag in ("enabled", "benchmark", "deterministic", "allow_tf32")
        if owner_name in names and flag in names and hasattr(owner, flag)
    }


def get_torch_settings() -> dict[str, Property]:
    """Return the global settings that select the operators of a call or their dtypes."""
    cuda = torch.backends.cuda
    return {
        "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "the thread count": (torch.get_num_threads, torch.set_num_threads),
        "deterministic mode": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        "math attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        "efficient attention": (
            cuda.mem_efficient_sdp_enabled,
            cuda.enable_mem_efficient_sdp,
        ),
    }
