"""Turns a graph of expressions into statements.

Each common subexpression is assigned to a variable, guarded by the disjunction of the
path conditions of its uses. A gradient that is not requested therefore costs nothing,
and an absent tensor is never accessed. If a guard would be too large, or would depend
on the value that it guards, the value is evaluated lazily by its first use.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from weakref import WeakKeyDictionary

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.function import (
    Body,
    Result,
)
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.schedule import liveness, loop_passes
from gradsmith.codegen.formula.schedule.blocks import (
    ELEMENT_LABEL,
    Assign,
    Block,
    RaiseStatement,
    Statement,
    Yield,
    needs_statements,
    nest_statements,
)
from gradsmith.codegen.formula.schedule.code_motion import (
    find_loop_invariants,
    is_cheap_to_duplicate,
)
from gradsmith.codegen.formula.schedule.guards import (
    ALWAYS,
    Guard,
    Path,
    extend_guard,
    is_large,
    list_conditions,
    simplify_guard,
)
from gradsmith.codegen.spec import types

#: A longer chain of lazy values would overflow Python's stack.
_MAX_LAZY_CHAIN = 300
#: Python compiles at most 20 nested loops and 100 levels of indentation.
_MAX_LOOP_DEPTH = 12
_MAX_INLINE_SIZE = 14
_MAX_ATTEMPTS = 4


class ScheduleLimitError(Exception):
    """The statements would exceed a limit of Python. The message names the limit."""


_scheduled_bodies: WeakKeyDictionary[Body, Block] = WeakKeyDictionary()


def schedule_body(body: Body) -> Block:
    """Return the statements of `body`, cached for its lifetime.

    Raise `ScheduleLimitError` if Python could not compile or run them.
    """
    if body not in _scheduled_bodies:
        results, loop_conditions = [*body.effects, *body.results], {}
        if any(node.kind is OpKind.LOOP for node in body.nodes):
            results = loop_passes.prepare_loops(results, body.names)
            loop_conditions = loop_passes.find_result_conditions(results)
        _scheduled_bodies[body] = schedule_results(
            results, body.names, loop_conditions, assumption=body.assumption
        )
    return _scheduled_bodies[body]


def schedule_results(
    results: Sequence[Result],
    names: Mapping[Node, str],
    loop_conditions: Mapping[Node, Node],
    available: frozenset[Node] = frozenset(),
    assumption: Node = builder.TRUE,
    depth: int = 0,
) -> Block:
    """Return the statements that compute `results`.

    `names` holds the formula's own variable names, and `available` the values that
    enclosing blocks computed. The block runs inside `depth` loops, and only where
    `assumption` holds. A loop result in `loop_conditions` is computed only where its
    condition holds.
    """
    unguarded: set[Node] = set()
    while True:
        scheduler = _Scheduler(
            names, loop_conditions, available, unguarded, assumption, depth
        )
        try:
            return scheduler.build_block(results)
        except _GuardCycleError as cycle:
            is_last = len(unguarded) >= _MAX_ATTEMPTS
            unguarded.update(scheduler.guards if is_last else [cycle.node])


class _GuardCycleError(Exception):
    """The guard of the assignment of `node` depends on `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _Scheduler:
    def __init__(
        self,
        names: Mapping[Node, str],
        loop_conditions: Mapping[Node, Node],
        available: frozenset[Node],
        unguarded: set[Node],
        assumption: Node,
        depth: int,
    ) -> None:
        self.depth = depth
        self.assumption = assumption
        self.names = names
        self.loop_conditions = loop_conditions
        self.available = available
        #: Values that are evaluated lazily unless their guard is `ALWAYS`.
        self.unguarded = unguarded
        #: The guard of each value. A value without an entry is evaluated lazily.
        self.guards: dict[Node, Guard] = {}
        self.assigned: set[Node] = set()
        self.bodies: dict[Node, Block] = {}
        self.guarded_statements: list[tuple[Guard, Statement]] = []
        self.emitted: set[Node] = set()
        #: The results of a loop step, which go to a variable of the loop.
        self.step_values: set[Node] = set()

    def build_block(self, results: Sequence[Result]) -> Block:
        self.step_values = {
            r.node for r in results if r.label.startswith(loop_passes.STEP_LABEL_PREFIX)
        }
        error_paths: dict[str, list[Path]] = {}
        yields = [self.split_result(result, error_paths) for result in results]
        terminators: list[tuple[Guard, Statement]] = [
            (simplify_guard(paths, self.assumption), RaiseStatement(message))
            for message, paths in error_paths.items()
        ]
        terminators += [
            (simplify_guard(guard, self.assumption), terminator)
            for guard, terminator in yields
            if guard
        ]
        self.select_assignments(*self.compute_guards(terminators))
        for guard, terminator in terminators:
            roots = list_conditions(guard) + (
                [terminator.node] if isinstance(terminator, Yield) else []
            )
            self.emit_assignments(roots)
            self.guarded_statements.append((guard, terminator))
        return Block(
            nest_statements(self.guarded_statements), self.bodies, self.available
        )

    def split_result(
        self, result: Result, error_paths: dict[str, list[Path]]
    ) -> tuple[Guard, Yield]:
        """Return the guard and the statement that yield `result`.

        Outer branches that are None become part of the guard, and those that raise are
        added to `error_paths`.
        """
        node, guard = result.node, extend_guard(ALWAYS, result.condition, True)
        is_optional = result.may_be_absent
        while guard:
            if is_optional and node.kind is OpKind.SOME:
                node = node.args[0]
            if node.kind is OpKind.FAIL and is_optional:
                error_paths.setdefault(node.attr, []).extend(guard)
            if is_optional and (
                node.kind is OpKind.FAIL or builder.is_none_const(node)
            ):
                guard = ()
            if node.kind is not OpKind.IF:
                break
            condition, then, otherwise = node.args
            exit_branch = next(
                (
                    branch
                    for branch in (then, otherwise)
                    if branch.kind is OpKind.FAIL
                    or (is_optional and builder.is_none_const(branch))
                ),
                None,
            )
            if exit_branch is None:
                break
            if exit_branch.kind is OpKind.FAIL:
                error_paths.setdefault(exit_branch.attr, []).extend(
                    extend_guard(guard, condition, exit_branch is then, self.available)
                )
            else:
                guard = extend_guard(
                    guard, condition, exit_branch is not then, self.available
                )
            node = otherwise if exit_branch is then else then
        return guard, Yield(result.label, node)

    def get_operands(self, node: Node) -> Sequence[Node]:
        if node in self.available:
            return ()
        if node.kind.info.is_loop:
            return [*node.args[1:], *chain(*find_loop_invariants(node))]
        return node.args

    def compute_guards(
        self, terminators: Sequence[tuple[Guard, Statement]]
    ) -> tuple[list[Node], Counter[Node]]:
        """Fill `self.guards`. Return the values in postorder, and their use counts."""
        use_paths: dict[Node, list[Path]] = defaultdict(list)
        #: Values that are also used under conditions that no guard describes.
        lazy_values = set(self.unguarded)
        #: The paths on which a loop runs that uses the value in only some iterations.
        possible_use_paths: dict[Node, list[Path]] = defaultdict(list)
        uses: Counter[Node] = Counter()
        for guard, terminator in terminators:
            for path in guard:
                for index, (condition, _) in enumerate(path):
                    use_paths[condition].append(path[:index])
            uses.update(list_conditions(guard))
            if isinstance(terminator, Yield):
                use_paths[terminator.node] += guard
                uses[terminator.node] += 1
        order = walk(list(use_paths), self.get_operands)
        for node in reversed(order):
            guard = simplify_guard(use_paths[node], self.assumption)
            if (
                node in possible_use_paths
                and simplify_guard([*guard, *possible_use_paths[node]], self.assumption)
                != guard
            ):
                lazy_values.add(node)
            if guard == ALWAYS or not (node in lazy_values or is_large(guard)):
                # An unreachable value is still printed, so it is lazy and never runs.
                self.guards |= {node: guard} if guard else {}
            else:
                lazy_values.update(self.get_operands(node))
                guard = ()
            if node.kind.info.is_loop and node not in self.available:
                unconditional, conditional = find_loop_invariants(node)
                for child in (*node.args[1:], *unconditional):
                    use_paths[child] += guard
                for child in conditional:
                    possible_use_paths[child] += guard
                uses.update([*node.args[1:], *unconditional * 2, *conditional * 2])
                continue
            repeats = (
                uses[node]
                if is_cheap_to_duplicate(node) or node.kind.info.is_free
                else 1
            )
            for index, child in enumerate(self.get_operands(node)):
                child_guard = guard
                if node.kind is OpKind.IF and index:
                    child_guard = extend_guard(
                        guard, node.args[0], index == 1, self.available
                    )
                use_paths[child] += child_guard
                uses[child] += repeats
        return order, uses

    def select_assignments(self, order: Sequence[Node], uses: Counter[Node]) -> None:
        """Fill `self.assigned` with the values that get a variable."""
        sizes: dict[Node, int] = {}
        for node in order:
            size = 1 + sum(
                1 if operand in self.assigned else sizes[operand]
                for operand in self.get_operands(node)
            )
            sizes[node] = (
                1 if is_cheap_to_duplicate(node) or node in self.available else size
            )
            if node.kind.info.is_loop and node not in self.available:
                self.schedule_loop_body(node)
            if self.should_assign(node, uses[node], size):
                self.assigned.add(node)
        # A condition in the guard of an assignment has one more use, in that guard.
        guard_conditions = [
            operand
            for node in order
            if node in self.assigned
            for operand in list_conditions(self.guards.get(node, ()))
        ]
        while guard_conditions:
            condition = guard_conditions.pop()
            if condition not in self.assigned and self.should_assign(condition, 2, 0):
                self.assigned.add(condition)
                guard_conditions += list_conditions(self.guards.get(condition, ()))
        if len(order) - len(self.guards) > _MAX_LAZY_CHAIN:
            self.check_lazy_chains(order)

    def check_lazy_chains(self, order: Sequence[Node]) -> None:
        """Raise `ScheduleLimitError` if lazy values nest deeper than `_MAX_LAZY_CHAIN`."""
        depths: dict[Node, int] = {}
        for node in (node for node in order if node not in self.guards):
            operand_depths = (depths.get(child, 0) for child in self.get_operands(node))
            depths[node] = max(operand_depths, default=0) + (node in self.assigned)
            if depths[node] > _MAX_LAZY_CHAIN:
                raise ScheduleLimitError(
                    "chain too many operations under too many conditions"
                )

    def should_assign(self, node: Node, use_count: int, size: int) -> bool:
        if node in self.available or node.kind.info.is_free:
            return False
        if node.type.kind == "tuple":
            return node.kind in (OpKind.CALL, OpKind.LOOP)
        if is_cheap_to_duplicate(node) or node.type.required == types.NEVER:
            return False
        if node.kind.info.is_loop and needs_statements(node, self.bodies[node]):
            return True  # Python has no statements inside expressions.
        is_named_in_formula = (
            node in self.names
            and node.type.contains_tensors
            and size > 4
            and node not in self.step_values
        )
        return use_count > 1 or size > _MAX_INLINE_SIZE or is_named_in_formula

    def emit_assignments(self, roots: Iterable[Node]) -> None:
        """Append the assignments that `roots` depend on, in dependency order."""

        def get_dependencies(node: Node) -> list[Node]:
            if node in self.emitted:
                return []
            guard = self.guards.get(node, ()) if node in self.assigned else ()
            return [*list_conditions(guard), *self.get_operands(node)]

        for node in walk(roots, get_dependencies):
            if node in self.emitted:
                continue
            unresolved = [
                other for other in get_dependencies(node) if other not in self.emitted
            ]
            if unresolved:
                # Make a value on the cycle lazy, preferring one that is not a tensor.
                candidates = [
                    candidate
                    for candidate in walk(unresolved, get_dependencies)
                    if candidate in self.assigned
                ]
                raise _GuardCycleError(
                    next(
                        candidate
                        for candidate in sorted(
                            candidates,
                            key=lambda candidate: candidate.type.contains_tensors,
                        )
                        if candidate
                        in walk(
                            list_conditions(self.guards.get(candidate, ())),
                            get_dependencies,
                        )
                    )
                )
            self.emitted.add(node)
            if node in self.assigned:
                statement = Assign(node, is_lazy=node not in self.guards)
                self.guarded_statements.append(
                    (self.guards.get(node, ALWAYS), statement)
                )

    def schedule_loop_body(self, node: Node) -> Block:
        """Return the block for the body of the loop `node`."""
        if node not in self.bodies:
            if self.depth >= _MAX_LOOP_DEPTH:
                raise ScheduleLimitError(f"nest more than {_MAX_LOOP_DEPTH} loops")
            computed = self.available | self.assigned.intersection(
                chain(*find_loop_invariants(node))
            )
            outer = frozenset(
                n for n in computed if n.free_variables.isdisjoint(node.attr)
            )
            results = [Result(ELEMENT_LABEL, node.args[0])]
            if node.kind is OpKind.LOOP:
                results = loop_passes.list_step_results(node, self.loop_conditions)
            assumption = self.loop_conditions.get(node, builder.TRUE)
            block = schedule_results(
                results, self.names, {}, outer, assumption, self.depth + 1
            )
            if node.kind is OpKind.LOOP and liveness.reads_chunks(node):
                block = liveness.insert_releases(block)
            self.bodies[node] = block
        return self.bodies[node]
