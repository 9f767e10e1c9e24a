"""A guard on a watched dict gives the same result as one that is always evaluated."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.graph.python_state.guard_set import Guard, GuardSet, make_error

ENTRIES = st.dictionaries(st.sampled_from("abc"), st.integers(0, 1), max_size=3)
MUTATIONS = {
    "update": dict.update,
    "clear": lambda target, entries: target.clear(),
    "pop": lambda target, entries: [target.pop(key, None) for key in entries],
    "assign": lambda target, entries: [target.__setitem__(*x) for x in entries.items()],
}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(ENTRIES, st.lists(st.tuples(st.sampled_from(list(MUTATIONS)), ENTRIES)))
def test_watched_guard_detects_every_mutation(target, mutations):
    expected = target.get("a")
    explain = make_error("another value", "the earlier one")
    guard = Guard("{0}.get('a') == {1}", (target, expected), explain, False, target)
    guard_set = GuardSet([], [guard])
    assert guard_set.check([]) == []
    for name, entries in mutations:
        MUTATIONS[name](target, entries)
        assert (guard_set.check([]) is not None) == (target.get("a") == expected)
