"""Finds repeated op sequences by byte-pair encoding."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

type Span = tuple[int, int]
type Pair = tuple[int, int]
_NO_TOKEN = -1


def find_repeated_spans(
    sequences: Iterable[Iterable[Hashable | None]], min_length: int, max_length: int
) -> list[list[Span]]:
    """Return, for each sequence, disjoint [start, end) spans that occur at least twice.

    A span has `min_length` to `max_length` elements and contains no None. The running
    time is approximately linear in the total length.
    """
    all_sequences = list(map(tuple, sequences))
    sequence_counts = Counter(all_sequences)
    token_list = _TokenList(sequence_counts)
    token_list.merge_pairs(min_length, max_length)
    spans, start = {}, 0
    for sequence in sequence_counts:
        spans[sequence] = [
            (index - start, index - start + token_list.lengths[token])
            for index, token in enumerate(
                token_list.tokens[start : start + len(sequence)], start
            )
            if token != _NO_TOKEN
            and token_list.lengths[token] >= min_length
            and token_list.use_counts[token] > 1
        ]
        start += len(sequence) + 1
    return [spans[sequence] for sequence in all_sequences]


class _TokenList:
    """All sequences as one linked list.

    A merged token has the index of its first element.
    """

    def __init__(self, sequence_counts: Counter[tuple[Hashable | None, ...]]) -> None:
        ids: dict[Hashable, int] = {}
        self.tokens: list[int] = []
        self.weights: list[int] = []
        for sequence, count in sequence_counts.items():
            self.tokens += [
                _NO_TOKEN if element is None else ids.setdefault(element, len(ids))
                for element in (*sequence, None)
            ]
            self.weights += [count] * (len(sequence) + 1)
        self.lengths = [1] * len(ids)
        self.use_counts: Counter[int] = Counter()
        self.previous_indices = list(range(-1, len(self.tokens) - 1))
        self.pair_counts: Counter[Pair] = Counter()
        self.pair_indices: defaultdict[Pair, list[int]] = defaultdict(list)
        for index, token in enumerate(self.tokens):
            self.use_counts[token] += self.weights[index]
            self._update_pair_count(index, 1)

    def _get_pair(self, index: int) -> Pair | None:
        first = self.tokens[index]
        second = (
            _NO_TOKEN
            if first == _NO_TOKEN
            else self.tokens[index + self.lengths[first]]
        )
        return None if second == _NO_TOKEN else (first, second)

    def _update_pair_count(self, index: int, sign: int) -> Pair | None:
        """Add (`sign` 1) or remove (`sign` -1) the pair at `index`, and return it."""
        if pair := self._get_pair(index):
            self.pair_counts[pair] += sign * self.weights[index]
            if sign > 0:
                self.pair_indices[pair].append(index)
        return pair

    def merge_pairs(self, min_length: int, max_length: int) -> None:
        """Merge the most frequent pair until no pair can be merged."""
        queue = [(-count, pair) for pair, count in self.pair_counts.items()]
        heapq.heapify(queue)
        while queue:
            priority, pair = heapq.heappop(queue)
            count, length = self.pair_counts[pair], self.lengths[pair[0]]
            # Consecutive copies of a block stay separate: it is the repeating unit.
            is_repeated_block = pair[0] == pair[1] and length >= min_length
            if (
                count < 2
                or is_repeated_block
                or length + self.lengths[pair[1]] > max_length
            ):
                continue
            for updated_pair in (
                self._merge_pair(pair) if count == -priority else [pair]
            ):
                heapq.heappush(queue, (-self.pair_counts[updated_pair], updated_pair))

    def _merge_pair(self, pair: Pair) -> set[Pair]:
        """Replace each occurrence of `pair` with a new token.

        Return the pairs created.
        """
        merged_token, new_pairs = len(self.lengths), set()
        self.lengths.append(self.lengths[pair[0]] + self.lengths[pair[1]])
        for index in sorted(self.pair_indices.pop(pair)):
            if self._get_pair(index) != pair:
                continue
            previous_index, second_index = (
                self.previous_indices[index],
                index + self.lengths[pair[0]],
            )
            for affected_index in (previous_index, index, second_index):
                self._update_pair_count(affected_index, -1)
            self.tokens[index], self.tokens[second_index] = merged_token, _NO_TOKEN
            self.previous_indices[index + self.lengths[merged_token]] = index
            self.use_counts[merged_token] += self.weights[index]
            new_pairs |= {
                self._update_pair_count(previous_index, 1),
                self._update_pair_count(index, 1),
            }
        return set(filter(None, new_pairs))
