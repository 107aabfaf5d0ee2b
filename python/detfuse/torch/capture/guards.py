"""All that a trace has read of the program's state, and the check that it reads the same now."""

import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from .trees import same
from .weights import Weights

Reader = Callable[..., Any]
_call: Reader = operator.methodcaller("__call__")


class _Reads:
    """Calls of one function. They are repeated in bulk, with no loop in Python."""

    def __init__(self) -> None:
        self.columns: list[list[Any]] = []  # One for each argument.
        self.results: list[Any] = []
        self._counts: list[int] = []  # Of each call's results.

    def add(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self.columns = self.columns or [[] for _ in arguments]
        for column, argument in zip(self.columns, arguments, strict=True):
            column.append(argument)
        self.results += results
        self._counts.append(len(results))

    def remove(self, matches: Callable[..., bool]) -> bool:
        """Drops the calls whose arguments match, and tells whether there were any."""
        kept = [not it for it in map(matches, *self.columns)]
        self.columns = [[*itertools.compress(it, kept)] for it in self.columns]
        repeated = itertools.chain(*map(itertools.repeat, kept, self._counts))
        self.results = [*itertools.compress(self.results, repeated)]
        self._counts = [*itertools.compress(self._counts, kept)]
        return not all(kept)

    def match(self, results: Iterable[Any]) -> bool:
        now, past = list(results), self.results
        if len(now) != len(past):
            return False
        if all(map(operator.is_, now, past)):
            return True
        changed = itertools.compress(zip(now, past, strict=True), map(operator.is_not, now, past))
        return all(itertools.starmap(same, changed))


class Guards:
    """A reader must have no effects. It gives one answer for the whole of a trace."""

    def __init__(self) -> None:
        self.weights = Weights()
        self.objects: dict[int, Any] = {}  # Those of the state that the trace met, by their ids.
        self._values: dict[tuple[Reader, int], _Reads] = defaultdict(_Reads)
        self._lists: dict[Reader, _Reads] = defaultdict(_Reads)
        self._empty: list[Any] = []  # Most containers are, such as those of hooks.
        self._answers: dict[tuple[Any, ...], Any] = {}

    def read(self, reader: Reader, *arguments: Any) -> Any:
        key = reader, *[it if type(it) is str else id(it) for it in arguments]
        if key not in self._answers:
            self._answers[key] = self.expect(reader(*arguments), reader, *arguments)
        return self._answers[key]

    def expect(self, result: Any, reader: Reader, *arguments: Any) -> Any:
        reader, arguments = (reader, arguments) if arguments else (_call, (reader,))
        self._values[reader, len(arguments)].add(arguments, [result])
        return result

    def read_all(self, base: Any, container: Any) -> list[Any]:
        """The items of a container whose built-in type is `base`. Keys and values take turns."""
        readers = [base.keys, base.values] if hasattr(base, "keys") else [base.__iter__]
        columns = [list(reader(container)) for reader in readers]
        if not columns[0] and type(container) is base:
            self._empty.append(container)
            return []
        self.expect(len(columns[0]), base.__len__, container)
        for reader, items in zip(readers, columns, strict=True):
            self._lists[reader].add([container], items)
        return [*itertools.chain(*zip(*columns, strict=True))]

    def release(self, container: Any, keys: Collection[Any] | None) -> None:
        """Lets these items of a dict or a list change. None stands for all."""

        def is_it(first: Any, *rest: Any) -> bool:
            return first is container

        whole = any([it.remove(is_it) for it in self._lists.values()])
        whole |= any(it is container for it in self._empty)
        self._empty = [it for it in self._empty if it is not container]
        if isinstance(container, list):
            for i in set(range(len(container))).difference(keys or ()):
                self.read(list.__getitem__, container, i)
            return
        for (reader, _), reads in self._values.items():
            if reader is dict.get:
                reads.remove(lambda it, key, *_: it is container and (not keys or key in keys))
            elif reader in (dict.__len__, OrderedDict.__len__):
                reads.remove(is_it)
        if whole and keys:
            self.expect(True, frozenset.issuperset, frozenset({*container, *keys}), container)
            for key in container.keys() - keys:
                self.expect(container[key], dict.__getitem__, container, key)

    def objects_hold(self) -> bool:
        if any(self._empty):
            return False
        try:
            return all(
                reads.match(map(reader, *reads.columns))
                for (reader, _), reads in self._values.items()
            ) and all(
                reads.match(itertools.chain.from_iterable(map(reader, *reads.columns)))
                for reader, reads in self._lists.items()
            )
        except Exception:  # What was there to read is gone, or another thread is changing it.
            return False

    def hold(self) -> bool:
        return self.objects_hold() and self.weights.hold()
