"""Watches the runs of one trace for what they store, and makes the tests of a cache's key fail."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .caches import Run, Stored, as_key, has_matched, is_leaf
from .nodes import Kind, Node, Value
from .sandbox import Sandbox
from .shadows import MISSING, WRITES
from .sizes import holds_sizes
from .trees import Untraceable, flatten, same, translate

# A dict that is keyed by sizes is given so many other entries, to see whether it evicts any.
FILLERS = 4096


class _Filler:
    pass


def _has_number_keys(table: Any) -> bool:
    return isinstance(table, dict | set) and any(isinstance(it, int | tuple) for it in table)


class Probe:
    """`tests` are guards of an earlier trace, which hit a cache if there is one."""

    def __init__(self, sandbox: Sandbox, tests: Sequence[Node]) -> None:
        self._sandbox, self.expects_cache = sandbox, bool(tests)
        self.sizes_hash_alike = any(it.func is as_key for it in tests)
        self.run = Run({it.site for it in tests if it.func is not as_key})
        self.used: set[int] = set()  # The ids of all that ops have taken.
        self._earlier: set[Node] = set()
        # Each write so far, with its container, its key, its item and its `Stored.test`.
        self._writes: dict[Any, tuple[Any, Any, Any, int]] = {}
        self._new: set[Any] = set()  # Those of this run.
        self._filled: set[int] = set()
        self._tensors: list[tuple[Any, Value]] = []

    def start(self, failing: set[Any] | None) -> None:
        shared = Kind.INPUT, Kind.CONSTANT
        self._earlier.update(it for it in self.run.nodes if it.kind not in shared)
        self.run, self._new = Run(failing), set()
        for container, key, item, _ in self._writes.values():
            if holds_sizes(key) and id(container) not in self._filled:
                self._filled.add(id(container))
                shadow = self._sandbox.shadows[id(container)]
                dict.update(shadow, {_Filler(): item for _ in range(FILLERS)})

    def _is_old(self, value: Value) -> bool:
        node = value.node
        return (
            node in self._earlier or not value.is_tensor and any(map(self._is_old, node.operands))
        )

    def fails(self, guard: Node) -> bool:
        """Whether this is the test of a key, which is to find another."""
        if guard.func not in (operator.eq, operator.ne):
            return False
        failing = self.run.failing
        is_old = bool(self._earlier) and any(map(self._is_old, guard.operands))
        fails = is_old if failing is None else guard.site in failing
        if fails:
            self._note_writes()
        if fails or is_old:
            self.run.tests.append(guard)
        return fails

    def _note_writes(self) -> None:
        seen, fillers = set(), 0
        for container, key, item in self._sandbox.writes():
            if item is MISSING:
                raise Untraceable(WRITES)
            if type(key) is _Filler:
                fillers += 1
                continue
            seen.add(place := (id(container), id(key) if holds_sizes(key) else key))
            if place not in self._writes or not same(self._writes[place][2], item):
                self._writes[place] = container, key, item, sum(map(has_matched, self.run.tests))
                self._new.add(place)
        if seen != self._writes.keys() or fillers != FILLERS * len(self._filled):
            raise Untraceable(WRITES)

    def finish(self, value_of: Callable[[Any], Value]) -> None:
        """Lists what the run has stored."""
        self._note_writes()
        if any(value_of(tensor) is not value for tensor, value in self._tensors):
            raise Untraceable(WRITES)
        for container, key, item, test in (it for k, it in self._writes.items() if k in self._new):
            leaves: list[Any] = []
            try:
                structure = translate(flatten((key, item), is_leaf, leaves), self._sandbox.original)
                values: list[Any] = [
                    it if type(it) in (int, float) else value_of(it) for it in leaves
                ]
            except Untraceable:
                raise Untraceable(WRITES) from None
            self._tensors += [
                it for it in zip(leaves, values, strict=True) if isinstance(it[1], Value)
            ]
            self.run.stored.append(Stored(container, structure, values, holds_sizes(key), test))

    def release(self) -> None:
        """Takes the guards off the caches."""
        guards, shadows = self._sandbox.guards, self._sandbox.shadows
        slots: dict[int, tuple[Any, set[Any] | None]] = {}
        for container, key, *_ in self._writes.values():
            keys = slots.get(id(container), (None, set()))[1]
            keys = None if keys is None or holds_sizes(key) else keys | {key}
            slots[id(container)] = container, keys
        by_sizes = {key for key, (_, keys) in slots.items() if keys is None}
        # A size could not have been found in any other dict.
        others = (it for it in self._sandbox.tables() if id(it) not in by_sizes)
        if self.sizes_hash_alike and any(map(_has_number_keys, others)):
            raise Untraceable(WRITES)
        for container, keys in slots.values():
            guards.release(container, keys)
            get = container.get if isinstance(container, dict) else container.__getitem__
            flatten([*map(get, keys or container)], torch.is_tensor, tensors := list[Any]())
            for tensor in (it for it in tensors if id(shadows.get(id(it))) not in self.used):
                guards.weights.release(tensor)
