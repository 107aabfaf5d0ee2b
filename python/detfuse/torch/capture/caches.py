"""Code that keeps what it has worked out from sizes, and makes it again for other sizes.

Such code is run twice more: once with each test of a key failing, and once as it is, which hits.
If every run computes the same, the run that missed stands for all. What it stored becomes the
result of a `Cache`, which in each call looks into the real state or fills it.
"""

import dataclasses
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .nodes import Effect, Kind, Node, Trace, Value, live_nodes, name_of
from .shadows import MISSING, WRITES
from .sizes import is_size
from .steps import Declined, Miss, Steps
from .trees import Untraceable, flatten, unflatten
from .weights import digests

# Of these operands an op takes only the type and the device.
PROTOTYPES = {"to": 1, "type_as": 1} | {
    f"new_{it}": 0 for it in ("empty", "full", "ones", "tensor", "zeros")
}


def as_key(size: int) -> int:
    """The guard for a size that was hashed."""
    return size


def is_test(guard: Node) -> bool:
    """Whether it may belong to the test of a key."""
    return bool(guard.site) and guard.func in (operator.eq, operator.ne, as_key)


def has_matched(test: Node) -> bool:
    """Whether it finds its two numbers equal, unless it is made to fail."""
    return bool(test.results[0].example == (test.func is operator.eq))


class Hashed(Untraceable):
    """The code must be traced again with sizes that all hash alike, so that dicts compare them."""

    tests = [Node(Kind.GUARD, as_key)]


class Stored(NamedTuple):
    """An item that a run has put in a dict or a list. An attribute is one."""

    container: Any  # The real one.
    structure: Any  # Of the key and the item.
    leaves: list[Value | float]
    sized_key: bool
    test: int  # How many tests had failed before, of those that would have matched.


@dataclass
class Run:
    # Which tests fail: those at these places in the code or, for None, any of an earlier run's key.
    failing: set[Any] | None
    nodes: list[Node] = field(default_factory=list)
    structure: Any = None
    outputs: list[Value] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)
    tests: list[Node] = field(default_factory=list)  # They are in `nodes` unless they were failed.
    warnings: list[Effect] = field(default_factory=list)


# In a call


def is_leaf(item: Any) -> bool:
    return type(item) in (int, float) or is_size(item) or issubclass(type(item), torch.Tensor)


def _read(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return list.__getitem__(container, key)


class _Content(NamedTuple):
    """An item, taken apart."""

    form: Any
    leaves: list[Any]

    @staticmethod
    def of(item: Any) -> "_Content":
        leaves: list[Any] = []
        structure = flatten(item, is_leaf, leaves)
        return _Content(
            (structure, [it.dim() if torch.is_tensor(it) else None for it in leaves]), leaves
        )

    def outline(self) -> Any:
        """All but the values in its tensors."""
        leaves = self.leaves
        return self.form, [
            (it.dtype, it.device, it.shape) if torch.is_tensor(it) else it for it in leaves
        ]


class _Slot(NamedTuple):
    container: Any
    tested: bool  # Whether a test reads its key or its item.
    empty: Any  # The form in which it is known to be filled anew.


class Cache:
    """`fill` gives the leaves of each slot's key and item, for the sizes of a call. From the leaves
    of the items in the tested slots, `compared` gives the numbers that the tests compare."""

    def __init__(
        self, slots: list[_Slot], structures: list[Any], fill: Steps, compared: Steps
    ) -> None:
        self._slots, self._structures = slots, structures
        self._fill, self._compared = fill, compared
        self._tested = any(it.tested for it in slots)
        self._last: Any = None, [], []  # Some sizes, and the keys and the outlines for them.

    def __call__(self, *sizes: int) -> tuple[list[torch.Tensor], Effect | None]:
        last, keys, outlines = self._last
        if sizes == last and self._tested:
            present = self._present(keys)
            if [it.outline() for it in present] == outlines:
                return _tensors(present), None
        leaves = iter(self._fill.run(sizes)[0])
        keys, items = zip(*(unflatten(it, leaves) for it in self._structures), strict=True)
        present, made = self._present(keys), [*map(_Content.of, items)]
        self._last = sizes, keys, (outlines := [it.outline() for it in made])
        if not self._tested or self._misses(present, made):
            return _tensors(made), functools.partial(self._store, keys, items)
        if [it.outline() for it in present] != outlines:
            raise Declined("its cache holds what its own code would not put there")
        return _tensors(present), None

    def _misses(self, present: list[_Content], made: list[_Content]) -> bool:
        rows = zip(self._slots, present, made, strict=True)
        odd = [(slot, it.form == slot.empty) for slot, it, new in rows if it.form != new.form]
        if any(slot.tested and not empty for slot, empty in odd):
            raise Miss
        return any(empty for _, empty in odd) or self._numbers(present) != self._numbers(made)

    def _numbers(self, contents: list[_Content]) -> list[Any]:
        tested = itertools.compress(contents, (it.tested for it in self._slots))
        return self._compared.run([it for content in tested for it in content.leaves])[0]

    def _present(self, keys: Iterable[Any]) -> list[_Content]:
        containers = (it.container for it in self._slots)
        return [*map(_Content.of, map(_read, containers, keys))]

    def _store(self, keys: Iterable[Any], items: Iterable[Any]) -> None:
        for slot, key, item in zip(self._slots, keys, items, strict=True):
            slot.container[key] = item


def _tensors(contents: list[_Content]) -> list[torch.Tensor]:
    return [it for content in contents for it in content.leaves if torch.is_tensor(it)]


# In a trace


class _Classes:
    """Gives each value the first that is computed in the same way."""

    def __init__(self) -> None:
        self._first: dict[Value, Value] = {}
        self._nodes: dict[Any, list[Node]] = defaultdict(list)

    def first(self, value: Any) -> Any:
        return self._first.get(value, value)

    def add(self, nodes: Iterable[Node]) -> list[Node]:
        """Returns those that compute something new."""
        return [it for it in nodes if self._is_new(it)]

    def _is_new(self, node: Node) -> bool:
        if node.kind is Kind.INPUT:
            return True
        if node.kind is Kind.CONSTANT:  # Hashing a weight itself would cost it its mark.
            what: Any = node.results[0].example, str(digests([node.func.clone()]))
        else:  # A function may be made anew in each run.
            what = getattr(node.func, "__code__", None) or name_of(node.func)
        peers = self._nodes[what, tuple(map(self.first, node.operands))]
        for peer in peers:
            if peer.structure == node.structure and len(peer.results) == len(node.results):
                self._first.update(zip(node.results, peer.results, strict=True))
                return False
        peers.append(node)
        return True

    def outcome(self, run: Run) -> Any:
        return run.structure, [*map(self.first, run.outputs)], len(run.warnings)

    def writes(self, run: Run) -> list[Any]:
        return [(id(it[0]), it.structure, [*map(self.first, it.leaves)]) for it in run.stored]


def _from_sizes(nodes: Iterable[Node]) -> set[Value]:
    """The values that no element of an input bears on."""
    found: set[Value] = set()
    for node in nodes:
        spared = PROTOTYPES.get(node.verb) if node.kind is Kind.OP else None
        if all(it in found or i == spared for i, it in enumerate(node.operands)):
            found.update(
                it for it in node.results if node.kind is not Kind.INPUT or not it.is_tensor
            )
        elif node.kind is Kind.SIZE and not node.results[0].data_dependent:
            found.update(node.results)
    return found


def _values(stored: Iterable[Stored]) -> list[Value]:
    return [it for item in stored for it in item.leaves if isinstance(it, Value)]


def _require(condition: object) -> None:
    if not condition:
        raise Untraceable(WRITES)


def _require_order(nodes: list[Node], wanted: list[Value]) -> None:
    """All that is wanted follows from `nodes`, each of which comes after its operands."""
    done: set[Value] = set()
    for node in live_nodes(nodes, wanted):
        _require(done.issuperset(node.operands))
        done.update(node.results)
    _require(done.issuperset(wanted))


def _filling(
    nodes: list[Node], stored: list[Stored], classes: _Classes
) -> tuple[list[Value], Steps]:
    """The sizes that `stored` follows from, and a copy of the ops between."""
    known, needed = _from_sizes(nodes), set(_values(stored))
    sizes: list[Value] = []
    steps: list[Node] = []
    for node in reversed(nodes):
        if needed.isdisjoint(node.results):
            continue
        if node.kind is Kind.INPUT or node.kind is Kind.SIZE and node.operands[0] not in known:
            sizes += node.results
            continue
        steps.append(node := dataclasses.replace(node, operands=list(node.operands)))
        for i, operand in enumerate(node.operands):
            if operand not in known:
                empty = torch.empty(0, dtype=operand.example.dtype, device=operand.example.device)
                steps.append(Node.call(Kind.CONSTANT, empty, (), operand.example))
                node.operands[i] = steps[-1].results[0]
        needed.update(node.operands)
    results = []
    for leaf in (it for item in stored for it in item.leaves):
        if not isinstance(leaf, Value):
            steps.append(Node.call(Kind.CONSTANT, leaf, (), leaf))
        results.append(leaf if isinstance(leaf, Value) else steps[-1].results[0])
    return [*map(classes.first, sizes)], Steps(steps[::-1], sizes, results)


def _arithmetic(value: Value, leaves: list[Any]) -> list[Node] | None:
    """The steps that work out a number from these leaves alone, if any do."""
    if value in leaves:
        return []
    if value.node.kind not in (Kind.SIZE, Kind.NUMBER):
        return None
    steps: list[Node] = []
    for operand in value.node.operands:
        if (earlier := _arithmetic(operand, leaves)) is None:
            return None
        steps += earlier
    return [*steps, dataclasses.replace(value.node)]


class _Group:
    """The items that one miss stores, and those of `tests` that read them."""

    def __init__(self, stored: list[Stored], tests: list[Node]) -> None:
        self.stored, self.tests = stored, list[Node]()
        steps, numbers, leaves = list[Node](), list[Value](), _values(stored)
        for test in tests:
            for operand in test.operands:
                if (found := _arithmetic(operand, leaves)) is not None:
                    self.tests.append(test)
                    steps, numbers = steps + found, [*numbers, operand]
        read = {*numbers, *(it for node in steps for it in node.operands)}
        self._slots, inputs = list[_Slot](), list[Any]()
        for item in stored:
            key = unflatten(item.structure.children[0], rest := iter(item.leaves))
            own = [*rest]
            tested = item.sized_key or not read.isdisjoint(own)
            empty = MISSING if item.sized_key else _read(item.container, key) if tested else None
            self._slots.append(_Slot(item.container, tested, _Content.of(empty).form))
            inputs += own if tested else []
        self._compared = Steps(steps, inputs, numbers)

    def node(self, nodes: list[Node], classes: _Classes) -> tuple[Node, list[Value]]:
        """That of its `Cache`, and the values that its results take the place of."""
        sizes, fill = _filling(nodes, self.stored, classes)
        cache = Cache(self._slots, [it.structure for it in self.stored], fill, self._compared)
        node = Node.call(Kind.STATE, cache, sizes, None)
        tensors = [it for it in _values(self.stored) if it.is_tensor]
        node.results = [Value(node, it.example) for it in tensors]
        return node, tensors


def _groups(first: Run, miss: Run, hit: Run) -> list[_Group]:
    """Each test must decide a miss by itself, and compare what that miss stores."""
    failed, passed = ([*filter(has_matched, it.tests)] for it in (miss, hit))
    # A dict compares its own keys, and does so in each use.
    groups = [_Group([it], []) for it in miss.stored if it.sized_key]
    keys = {*_values(it for it in first.stored + miss.stored if it.sized_key)}
    items: dict[int, list[Stored]] = defaultdict(list)
    for item in (it for it in miss.stored if not it.sized_key):
        items[item.test].append(item)
    _require(groups or items.keys() >= {*range(1, len(failed) + 1)})
    for count, stored in items.items():
        # Two caches may store the same size, though only one is keyed by it.
        foreign = {it.site for it in failed} - {it.site for it in failed[count - 1 : count]}
        groups.append(_Group(stored, [it for it in passed if it.site not in foreign]))
        _require(groups[-1].tests or not passed)
    known = {test for it in groups for test in it.tests}
    _require(all(it in known or keys.intersection(it.operands) for it in passed))
    return groups


def trace_with_caches(first: Run, again: Callable[[set[Any] | None], Run], trace: Trace) -> None:
    """Fills in `trace`, for code whose `first` run has stored something. `again` runs it once more,
    with the state that the last run left."""
    shared = [it for it in first.nodes if it.kind in (Kind.INPUT, Kind.CONSTANT)]
    stored = _values(first.stored)
    _require(_from_sizes(first.nodes).issuperset(stored))
    _require(any(it.node.kind is not Kind.CONSTANT for it in stored))
    if any(it.func is as_key for it in first.nodes):
        raise Hashed(WRITES)
    _require((miss := again(None)).stored)
    hit = again(set())
    _require(not (hit.stored and hit.tests))
    # The first difference must decide a miss.
    failed, passed = (Counter(test.site for test in it.tests) for it in (miss, hit))
    _require(failed <= passed or any(it.sized_key for it in miss.stored))
    # A key may have several tests, of which the first to fail skips the others.
    others = [again({it}) for it in passed.keys() - failed.keys()]
    _require(all(it.stored for it in others))

    groups, classes, nodes = _groups(first, miss, hit), _Classes(), [*shared, *miss.nodes]
    classes.add(nodes)
    _require_order(nodes, miss.outputs + _values(miss.stored))  # It has only tested the old keys.
    own = [it for it in first.nodes if it.kind not in (Kind.INPUT, Kind.CONSTANT, Kind.GUARD)]
    nodes += classes.add([*own, *hit.nodes])
    for run in others:
        classes.add(run.nodes)
    outcome, writes = classes.outcome(miss), classes.writes(miss)
    _require(all(classes.outcome(it) == outcome for it in (first, hit, *others)))
    _require(all(it in writes for run in (first, hit, *others) for it in classes.writes(run)))
    _require(_from_sizes(nodes).issuperset(_values(miss.stored)))
    for node in nodes[len(shared) + len(miss.nodes) :]:
        node.operands = [*map(classes.first, node.operands)]

    replaced: dict[Value, Value] = {}
    for node, tensors in [it.node(nodes, classes) for it in groups]:
        nodes.insert(max((nodes.index(it.node) + 1 for it in node.operands), default=0), node)
        replaced.update(zip(tensors, node.results, strict=True))
    for values in (miss.outputs, *(it.operands for it in nodes)):
        values[:] = [replaced.get(it, it) for it in values]
    _require_order(nodes, miss.outputs)
    trace.nodes, trace.outputs, trace.warnings = nodes, miss.outputs, miss.warnings
