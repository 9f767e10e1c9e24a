"""Variables that only some branches of an `if` assign."""

from gradsmith.codegen.formula.frontend import checks
from gradsmith.codegen.formula.frontend.environment import ExpressionLowerer
from gradsmith.codegen.formula.ir import builder, predicates
from gradsmith.codegen.formula.ir.conversions import unify
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.diagnostics import SpecError

type Binding = Node | SpecError | None


class PartialBinding(SpecError):
    """A variable that equals `value` where `condition` holds, and is unbound elsewhere."""

    def __init__(self, error: SpecError, condition: Node, value: Node) -> None:
        super().__init__(*error.diagnostics)
        self.condition, self.value = condition, value


def merge(
    condition: Node, first: Binding, second: Binding, error: SpecError
) -> SpecError:
    """Return the binding after an `if`, one of whose branches may leave it unbound."""
    conditions, values = [], []
    for binding in (first, second):
        if isinstance(binding, PartialBinding):
            conditions.append(binding.condition)
            values.append(binding.value)
        elif isinstance(binding, SpecError):
            return binding
        else:
            conditions.append(builder.TRUE if binding else builder.FALSE)
            values += [binding] if binding else []
    if (unified := unify(*values)) is None:
        return error
    value = builder.make_if(condition, unified[0], unified[-1])
    return PartialBinding(error, builder.make_if(condition, *conditions), value)


def read(lowerer: ExpressionLowerer, name: str, binding: PartialBinding) -> Node | None:
    """Return the value of `binding`, or None if a flag alone can leave it unbound.

    An `if`/`elif` chain of comparisons may cover every valid input, so it is checked at
    run time.
    """
    is_unbound = builder.make_not(binding.condition)
    failure = builder.make_and(lowerer.get_path_condition(), is_unbound)
    if failure is builder.FALSE:
        return binding.value
    if not any(atom.kind is OpKind.EQ for atom in predicates.find_atoms([is_unbound])):
        return None
    text = f"no branch assigned `{name}` for these arguments"
    checks.add_check(
        lowerer, is_unbound, "UnboundLocalError", checks.make_string(text), text
    )
    return binding.value
