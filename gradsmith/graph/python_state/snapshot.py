"""Records the Python state that a model can access, before the model accesses it.

The traversal starts at the model and its arguments, and continues each time a code object
first runs. It follows an attribute, a global or a closure cell only if code that has run
names it, so it does not enter the unrelated objects that a model refers to.
"""

import gc
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.python_state.accessors import (
    AttributeAccessor,
    CellAccessor,
    ClassAccessor,
    GlobalsAccessor,
    ItemSubsetAccessor,
    Location,
    NamespaceAccessor,
    PropertyAccessor,
    StateAccessor,
    find_native_state,
    format_location,
    get_attribute,
    get_backend_flags,
    get_global_generators,
    get_torch_settings,
)
from gradsmith.graph.python_state.bytecode import CodeNames, NameUses, find_names
from gradsmith.graph.python_state.code_classification import (
    Provenance,
    classify_file,
    classify_module,
)
from gradsmith.graph.python_state.introspection import (
    ATOMIC_TYPES,
    find_slot_names,
    has_user_data,
    is_native_class,
    list_references,
    make_contents_accessor,
)
from gradsmith.graph.python_state.iterators import IteratorProxy, is_native_iterator
from gradsmith.graph.tracing.traced_tensor import TracedTensor

_TORCH_PROVENANCES = (Provenance.TORCH, Provenance.RUNTIME)
_UNTRACKED = (Provenance.RUNTIME, Provenance.GRADSMITH)
_PLAIN_CONTAINERS = frozenset((dict, OrderedDict, list, tuple, set, MethodType))
#: Class attributes that describe the class, and that no program modifies.
_METADATA_NAMES = ("__dataclass_fields__", "__dataclass_params__")
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")


class StateSnapshot:
    def __init__(self, raise_unsupported: Callable[[str], Any]) -> None:
        self._raise_unsupported = raise_unsupported
        self.accessors: list[StateAccessor] = []
        #: The objects that existed before the call, by id.
        self.objects: dict[int, Any] = {id(sys.modules): sys.modules}
        #: Each tensor and the locations that hold it, by its id.
        self.tensors: dict[int, tuple[Tensor, list[Location]]] = {}
        self.loaded_names: set[str] = {"training", "__wrapped__"}
        self.appended_names: set[str] = set()
        self.stored_names: set[str] = set()
        #: Each module has several, so they get an accessor only once they have entries.
        self.empty_dicts: list[tuple[dict[Any, Any], Location]] = []
        self.iterators: list[IteratorProxy] = []
        #: What the model sees in place of a tensor of the state, by the tensor's id.
        self._substitutes: dict[int, Any] = {}
        #: Called for each tensor when it is first reached.
        self.on_tensor: Callable[[Tensor, Location], Any] = lambda *_: None
        self._substitutions: list[tuple[StateAccessor, Any, Any]] = []
        self._containers: dict[int, StateAccessor] = {}
        self._namespaces: dict[int, list[NamespaceAccessor]] = defaultdict(list)
        self._globals: dict[int, GlobalsAccessor] = {}
        self._gradient_owners: list[tuple[Tensor, str]] = []
        self._class_slots: dict[type, list[str] | None] = {}
        self._pending_names: dict[str, list[StateAccessor]] = defaultdict(list)
        # Code objects are keyed by id, because their hash takes time linear in their size.
        self._pending_code: dict[int, list[FunctionType]] = defaultdict(list)
        self.started_code: dict[int, CodeType] = {}
        self._nested_code: dict[int, CodeType] = {}
        #: The names that may be looked up in one of PyTorch's Python modules.
        self._torch_names: set[str] = set()
        self._torch_modules: list[ModuleType] = []
        self._reads_all_attributes = self._is_draining = False
        self._queue: list[tuple[Any, Location, bool]] = []
        self._read_all(self._add(PropertyAccessor(get_torch_settings(), "")))
        # Native functions reach these generators without naming them.
        for name, generator in get_global_generators().items():
            self.objects[id(generator)] = generator
            self._add(PropertyAccessor({"state": find_native_state(generator)}, name))

    def visit(self, value: Any, location: Location) -> None:
        """Record `value` and what the code that has run can reach from it."""
        self._queue.append((value, location, True))
        self._drain_queue()

    def add_attribute_names(self, uses: NameUses) -> None:
        new_loaded = uses.loaded - self.loaded_names
        self.loaded_names |= new_loaded
        self.appended_names |= uses.appended
        self.stored_names |= uses.stored
        for name in new_loaded:
            for accessor in self._pending_names.pop(name, ()):
                self._enqueue(accessor, name)
        for name in uses.appended:
            for accessor in self._pending_names.get(name, ()):
                self._enqueue(accessor, name, is_read=False)
        self._open_gradients()

    def add_code(
        self, code: CodeType, names: CodeNames, namespace: dict[str, Any]
    ) -> None:
        """Record what `code`, which uses `names` and the globals `namespace`, can access."""
        uses = names.globals
        accessor = self._get_globals(namespace, "")
        accessor.loaded_names |= uses.loaded | uses.appended
        accessor.used_names |= uses.loaded | uses.appended | uses.stored
        for name in uses.loaded | uses.appended:
            if name in accessor.before:
                self._enqueue(accessor, name, name in uses.loaded)
        imports = names.imports
        if "modules" in names.attributes.loaded and "sys" in uses.loaded:
            imports = {
                *imports,
                *names.attributes.loaded,
                namespace.get("__name__", ""),
            }
        for name in imports:
            for prefix in ("", f"{namespace.get('__package__')}."):
                self._queue.append((sys.modules.get(prefix + name), name, True))
        self.started_code[id(code)] = code
        is_user_code = classify_file(code.co_filename) is Provenance.USER
        self._torch_names |= (
            names.attributes.loaded if is_user_code else names.global_attributes
        )
        self._nested_code |= {id(x): x for x in code.co_consts if type(x) is CodeType}
        functions = self._pending_code.pop(id(code), [])
        is_unreached = (
            code.co_freevars and not functions and id(code) not in self._nested_code
        )
        if is_unreached and is_user_code:
            # Native code or PyTorch holds this closure, so only a heap scan finds it.
            functions = [x for x in gc.get_referrers(code) if type(x) is FunctionType]
        for function in functions:
            self.objects[id(function)] = function
            self._open_function(function)
        self.add_attribute_names(names.attributes)

    def add_module_dispatch(self) -> None:
        """Record what calling an `nn.Module` reads, whether or not it has hooks."""
        modules = internals.modules
        accessor = self._get_globals(modules.call_module.__globals__, "")
        accessor.loaded_names |= modules.GLOBAL_HOOK_TABLES
        for name in modules.GLOBAL_HOOK_TABLES:
            self._enqueue(accessor, name)
        self.add_attribute_names(NameUses(loaded={"forward", *modules.MODULE_TABLES}))

    def read_all_attributes(self, owner: Any) -> None:
        """Record that the model reads attributes of `owner` by computed names."""
        owners = (
            owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
        )
        for namespace_owner in owners:
            for accessor in self._namespaces.get(id(namespace_owner), ()):
                if has_user_data(accessor):
                    self._read_all(accessor)
        self._drain_queue()

    def read_all_globals(self, namespace: dict[str, Any]) -> None:
        self._read_all(self._get_globals(namespace, ""))
        self._drain_queue()

    def read_all_namespaces(self) -> None:
        """Record that the model reads the `__dict__` of some object."""
        self._reads_all_attributes = True
        for accessor in list(self.accessors):
            if isinstance(accessor, NamespaceAccessor) and has_user_data(accessor):
                self._read_all(accessor)
        self._drain_queue()

    def watch_gradient(self, tensor: Tensor, path: str) -> None:
        """Record `tensor.grad` once the model's code names it."""
        self._gradient_owners.append((tensor, path))
        self._open_gradients()

    def _open_gradients(self) -> None:
        while self._gradient_owners and self.uses_name("grad"):
            self._watch(AttributeAccessor(*self._gradient_owners.pop(), ("grad",)))
        self._drain_queue()

    def set_substitute(self, tensor: Tensor, substitute: Any) -> None:
        """Give the model `substitute` wherever the state holds `tensor`."""
        self._substitutes[id(tensor)] = substitute
        for location in self.tensors.get(id(tensor), (None, ()))[1]:
            if not isinstance(location, str):
                self._substitute(*location, substitute)

    def finish(self) -> None:
        """Keep only what guards need. Call this once the build's patches are removed."""
        for accessor in self.accessors:
            if isinstance(accessor, (GlobalsAccessor, ClassAccessor)):
                accessor.before = accessor.read()
        self._record_torch_modules()
        flags = get_backend_flags(self._torch_names)
        self._add(PropertyAccessor(flags, "")).is_read = True
        self.on_tensor = lambda tensor, location: None
        for table in (self._pending_names, self._namespaces, self._gradient_owners):
            table.clear()

    def _record_torch_modules(self) -> None:
        """These are large, and the build patches them, so they are only guarded."""
        for module in self._torch_modules:  # the list grows
            namespace = vars(module)
            names = namespace.keys() & self._torch_names
            self._add(ItemSubsetAccessor(namespace, module.__name__, names)).is_read = (
                True
            )
            for value in map(namespace.get, names):
                if isinstance(value, ModuleType) and id(value) not in self.objects:
                    self.objects[id(value)] = value
                    if classify_module(value) in _TORCH_PROVENANCES:
                        self._torch_modules.append(value)

    def track_filled_dicts(self, is_initial: bool) -> None:
        """Give each entry of `empty_dicts` that now has items an accessor.

        With `is_initial`, those items count as the contents before the call.
        """
        for value, location in self.empty_dicts:
            if value:
                accessor = self._add(StateAccessor(value, location))
                accessor.before = accessor.before if is_initial else {}
                accessor.is_read = True
        self.empty_dicts = [entry for entry in self.empty_dicts if not entry[0]]

    def uses_name(self, name: str) -> bool:
        return name in self.loaded_names or name in self.stored_names

    def find_unmodified(self) -> list[StateAccessor]:
        return [accessor for accessor in self.accessors if not accessor.is_modified()]

    def remove_substitutes(self) -> None:
        for accessor, key, substitute in self._substitutions:
            if accessor.read().get(key) is substitute:
                accessor.write({key: accessor.before[key]})
        self._substitutions.clear()

    def _add[T: StateAccessor](self, accessor: T) -> T:
        self.accessors.append(accessor)
        return accessor

    def _enqueue(self, accessor: StateAccessor, key: Any, is_read: bool = True) -> None:
        value = accessor.before[key]
        if type(value) not in ATOMIC_TYPES:
            self._queue.append((value, (accessor, key), is_read))

    def _read_all(self, accessor: StateAccessor) -> None:
        if not accessor.is_read:
            accessor.is_read = True
            for key in accessor.before:
                self._enqueue(accessor, key)
                if type(key) not in ATOMIC_TYPES and not isinstance(key, type):
                    self._queue.append((key, accessor.get_path(), True))

    def _drain_queue(self) -> None:
        if self._is_draining:  # recursion would be as deep as the queue is long
            return
        self._is_draining = True
        try:
            while self._queue:
                self._visit_value(*self._queue.pop())
        finally:
            self._is_draining = False

    def _visit_value(self, value: Any, location: Location, is_read: bool) -> None:
        kind = type(value)
        if kind in ATOMIC_TYPES:
            return
        identity = id(value)
        if identity in self.objects:
            pass
        elif (kind is dict or kind is OrderedDict) and not value:
            self.objects[identity] = value
            self.empty_dicts.append((value, location))
            return
        elif issubclass(kind, Tensor):
            self._open_tensor(value, location)
        elif is_native_iterator(kind):
            self._open_iterator(value, location)
        else:
            self.objects[identity] = value
            self._open(value, kind, location)
        container = self._containers.get(identity)
        if container is not None and (is_read or kind is not list):
            self._read_all(container)

    def _open(self, value: Any, kind: type, location: Location) -> None:
        if issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, ModuleType):
            self._open_module(value)
        elif kind is FunctionType:
            if id(value.__code__) in self.started_code:
                self._open_function(value)
            else:
                self._pending_code[id(value.__code__)].append(value)
            provenance = classify_file(value.__code__.co_filename)
            if provenance in (Provenance.RUNTIME, Provenance.PURE_STDLIB):
                # The wrapper of a decorator such as `no_grad` or `contextmanager`.
                self._queue.append(
                    (getattr(value, "__wrapped__", None), location, True)
                )
            elif provenance is Provenance.USER:
                self._watch(NamespaceAccessor(vars(value), value.__name__, value))
        elif kind is BuiltinFunctionType:
            if not isinstance(value.__self__, ModuleType):
                self._queue.append((value.__self__, location, True))
        else:
            self._open_native_object(value, kind, location)
            if kind not in _PLAIN_CONTAINERS:
                self._open_instance(value, kind, location)

    def _open_native_object(self, value: Any, kind: type, location: Location) -> None:
        if (accessor := make_contents_accessor(value, location)) is not None:
            self._containers[id(value)] = self._add(accessor)
        if references := list_references(value):
            path = format_location(location)
            self._queue += [(reference, path, True) for reference in references]

    def _open_instance(self, value: Any, kind: type, location: Location) -> None:
        if kind not in self._class_slots:
            provenance = classify_module(sys.modules.get(kind.__module__))
            is_tracked = provenance not in _UNTRACKED or issubclass(
                kind, torch.nn.Module
            )
            self._class_slots[kind] = find_slot_names(kind) if is_tracked else None
            self._queue.append((kind, "", True))
        slot_names = self._class_slots[kind]
        if slot_names is None:
            return
        if slot_names:
            self._watch(AttributeAccessor(value, location, slot_names))
        is_local = issubclass(kind, threading.local)
        namespace = vars(value) if is_local else get_attribute(value, "__dict__")
        if type(namespace) is dict:
            self._watch(accessor := NamespaceAccessor(namespace, location, value))
            if (
                kind is SimpleNamespace
            ):  # its native `==` and `repr` read every attribute
                self._read_all(accessor)

    def _open_class(self, kind: type) -> None:
        if is_native_class(kind):
            return
        provenance = classify_module(sys.modules.get(kind.__module__))
        if provenance in _UNTRACKED or provenance is Provenance.PURE_STDLIB:
            return
        accessor = ClassAccessor(vars(kind), kind.__name__, kind)
        # The interpreter calls special methods without any code naming them.
        special_methods = {
            name
            for name in accessor.before.keys() - self.loaded_names
            if name.startswith("__") and type(accessor.before[name]) is FunctionType
        } - {"__annotate_func__"}
        self._watch(accessor)
        self._queue += [(base, "", True) for base in (*kind.__bases__, type(kind))]
        if special_methods:
            self.add_attribute_names(NameUses(loaded=special_methods))

    def _open_module(self, module: ModuleType) -> None:
        provenance = classify_module(module)
        if provenance in _TORCH_PROVENANCES:
            self._torch_modules.append(module)
        elif provenance not in (Provenance.GRADSMITH, Provenance.PURE_STDLIB):
            accessor = self._get_globals(vars(module), vars(module).get("__name__", ""))
            accessor.owner = module
            self._watch(accessor, is_new=False)

    def _get_globals(self, namespace: dict[str, Any], path: str) -> GlobalsAccessor:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = self._add(GlobalsAccessor(namespace, path))
        return self._globals[id(namespace)]

    def _watch(self, accessor: NamespaceAccessor, is_new: bool = True) -> None:
        """Follow the entries of `accessor` whose names are loaded, now or later."""
        if is_new:
            self.accessors.append(accessor)
        self._namespaces[id(accessor.owner)].append(accessor)
        if self._reads_all_attributes and has_user_data(accessor):
            self._read_all(accessor)
            return
        loaded_names, pending_names = self.loaded_names, self._pending_names
        for name, value in accessor.before.items():
            if type(value) in ATOMIC_TYPES or name in _METADATA_NAMES:
                continue
            if name in loaded_names:
                self._queue.append((value, (accessor, name), True))
                continue
            pending_names[name].append(accessor)
            if name in self.appended_names:
                self._queue.append((value, (accessor, name), False))

    def _open_function(self, function: FunctionType) -> None:
        code = function.__code__
        is_user_code = classify_file(code.co_filename) is Provenance.USER
        if is_user_code:
            self._read_all(
                self._add(
                    AttributeAccessor(function, code.co_name, _FUNCTION_ATTRIBUTES)
                )
            )
        if not code.co_freevars:
            return
        uses = find_names(code).cells
        for name, cell in zip(
            code.co_freevars, function.__closure__ or (), strict=True
        ):
            if (accessor := self._containers.get(id(cell))) is None:
                self.objects[id(cell)] = cell
                contents = get_attribute(cell, "cell_contents")
                if not is_user_code and type(contents) is FunctionType:
                    # A library's decorator never rebinds the function that it wraps.
                    self._queue.append((contents, name, True))
                    continue
                accessor = self._add(CellAccessor(cell, name, ("cell_contents",)))
                self._containers[id(cell)] = accessor
            if name in uses.loaded or name in uses.appended or name == "__class__":
                accessor.is_read = True
                self._enqueue(
                    accessor, "cell_contents", name not in uses.appended - uses.loaded
                )

    def _open_tensor(self, tensor: Tensor, location: Location) -> None:
        if isinstance(tensor, TracedTensor):
            return
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, []
            self.on_tensor(tensor, location)
        self.tensors[id(tensor)][1].append(location)
        if id(tensor) in self._substitutes and not isinstance(location, str):
            self._substitute(*location, self._substitutes[id(tensor)])

    def _open_iterator(self, iterator: Any, location: Location) -> None:
        """An iterator cannot be rewound, so the model gets a proxy."""
        if isinstance(location, str):
            self._raise_unsupported(
                f"`{location}` is an iterator in an immutable container"
            )
            return
        accessor, key = location
        proxy = next((p for p in self.iterators if p.iterator is iterator), None)
        if proxy is None:
            proxy = IteratorProxy(
                iterator, accessor.get_path(key), self._raise_unsupported
            )
            self.iterators.append(proxy)
        self._substitute(accessor, key, proxy)

    def _substitute(self, accessor: StateAccessor, key: Any, substitute: Any) -> None:
        if accessor.read().get(key) is accessor.before[key]:
            self._substitutions.append((accessor, key, substitute))
            accessor.write({key: substitute})
