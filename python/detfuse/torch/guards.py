"""All that a trace has read of the program's state, and the check that it reads the same now."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from .trees import same
from .weights import Weights

Reader = Callable[..., Any]


class _Reads:
    """Calls of one function. They are repeated in bulk, with no loop in Python."""

    def __init__(self) -> None:
        self.arguments: list[tuple[Any, ...]] = []
        self.results: list[Any] = []

    def match(self, results: Iterable[Any]) -> bool:
        now, past = list(results), self.results
        if len(now) != len(past):
            return False
        changed = itertools.compress(zip(now, past, strict=True), map(operator.is_not, now, past))
        return all(itertools.starmap(same, changed))


class Guards:
    """A reader must have no effects. It gives one answer for the whole of a trace."""

    def __init__(self) -> None:
        self.weights = Weights()
        self.objects: dict[int, Any] = {}  # Those of the state that the trace met, by their ids.
        self._values: dict[Reader, _Reads] = defaultdict(_Reads)
        self._lists: dict[Reader, _Reads] = defaultdict(_Reads)
        self._answers: dict[tuple[Any, ...], Any] = {}

    def read(self, reader: Reader, *arguments: Any) -> Any:
        key = reader, *[it if type(it) is str else id(it) for it in arguments]
        if key not in self._answers:
            self._answers[key] = self.expect(reader(*arguments), reader, *arguments)
        return self._answers[key]

    def expect(self, result: Any, reader: Reader, *arguments: Any) -> Any:
        self._values[reader].arguments.append(arguments)
        self._values[reader].results.append(result)
        return result

    def read_all(self, reader: Reader, container: Any, length: Reader) -> list[Any]:
        """`reader` iterates over a container, whose `length` tells where it ends."""
        items = list(reader(container))
        if self.expect(len(items), length, container):
            self._lists[reader].arguments.append((container,))
            self._lists[reader].results += items
        return items

    def objects_hold(self) -> bool:
        try:
            return all(
                reads.match(itertools.starmap(reader, reads.arguments))
                for reader, reads in self._values.items()
            ) and all(
                reads.match(itertools.chain(*itertools.starmap(reader, reads.arguments)))
                for reader, reads in self._lists.items()
            )
        except Exception:  # What was there to read is gone, or another thread is changing it.
            return False

    def hold(self) -> bool:
        return self.objects_hold() and self.weights.hold()
