"""Renumber the ids of prompt blocks, so that they are small and unique within a trace."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from agentsched.formats.cells import shown
from agentsched.formats.json_values import Entry

RecordedId = int | str


def recorded_ids(entry: Entry) -> list[RecordedId]:
    """The entry's `hash_ids`, empty if it has none."""
    ids = entry.get("hash_ids")
    if ids is None:
        return []
    if not isinstance(ids, list):
        raise entry.error(f"hash_ids must be a list, not {shown(ids)}")
    if not set(map(type, ids)) <= {int, str}:
        for one in ids:
            if type(one) not in (int, str) and not (type(one) is float and one.is_integer()):
                raise entry.error(f"hash_ids must hold whole numbers or strings, not {shown(one)}")
    return ids


class BlockNumbers:
    """Hands out scopes. Equal ids get one number within a scope, and different numbers across scopes."""

    def __init__(self) -> None:
        self._next = count().__next__

    def scope(self) -> dict[RecordedId, int]:
        return defaultdict(self._next)


def numbered(ids: Sequence[RecordedId], scope: dict[RecordedId, int]) -> Sequence[int]:
    """The blocks' numbers: a `range` if they are consecutive, and otherwise an array of four bytes each."""
    numbers = list(map(scope.__getitem__, ids))
    if not numbers:
        return ()
    run = range(numbers[0], numbers[0] + len(numbers))
    return run if numbers[-1] == run[-1] and numbers == list(run) else array("I", numbers)
