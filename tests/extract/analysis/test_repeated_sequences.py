"""The search for repeated token sequences."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.extract.analysis.repeated_sequences import find_repeated_spans


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.lists(st.sampled_from([*"aabbc", None]), max_size=40), max_size=4),
    st.integers(1, 4),
    st.integers(0, 6),
)
def test_spans_are_disjoint_repeated_and_within_length_limits(
    sequences, min_length, extra_length
):
    texts = ["".join(token or " " for token in sequence) for sequence in sequences]
    joined_text = " ".join(texts)
    actual = find_repeated_spans(sequences, min_length, min_length + extra_length)
    for text, spans in zip(texts, actual, strict=True):
        boundaries = [boundary for span in spans for boundary in span]
        assert boundaries == sorted(boundaries)
        for start, end in spans:
            substring = text[start:end]
            assert (
                min_length <= len(substring) <= min_length + extra_length
                and " " not in substring
            )
            assert joined_text.find(substring) != joined_text.rfind(substring)


def test_consecutive_blocks_are_separate_spans():
    spans = find_repeated_spans(["x" + "abcde" * 4 + "y", "zabcde"], 4, 64)
    assert spans == [[(1, 6), (6, 11), (11, 16), (16, 21)], [(1, 6)]]
