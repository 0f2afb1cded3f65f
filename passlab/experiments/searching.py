"""`search`: the choice and order of passes that suits one model best."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from passlab.core.errors import PasslabError
from passlab.core.frames import DataFrame, frame
from passlab.devices.compiling import check_choice, compile
from passlab.devices.device import Arrays
from passlab.experiments import comparison
from passlab.experiments.ablation import enabled_passes, fired
from passlab.experiments.comparison import Comparison
from passlab.experiments.contestants import Settings
from passlab.experiments.fingerprints import graph_hash
from passlab.experiments.results import progress
from passlab.experiments.subjects import as_manager
from passlab.graph.interface import Shapes
from passlab.graph.model import Model, ModelLike, load
from passlab.passes import pipelines
from passlab.planner.costs import estimated_ms
from passlab.rewrite.manager import Manager
from passlab.rewrite.passes import Pass
from passlab.rewrite.run import Run

Order = tuple[Pass, ...]
_MEASURING_SECONDS, _CONFIRMING_SECONDS = 0.3, 2.0


class Found(Manager):
    """The best manager of a search. `trials` has a row for each order that was tried.

    `confirmation` times the source, the starting order and the winner anew, since the best of many
    noisy measurements owes something to luck.
    """

    trials: DataFrame
    confirmation: Comparison

    def plot(self) -> Any:
        return self.confirmation.plot()


def search(
    model: ModelLike,
    passes: Any = None,
    *,
    by: str | Callable[[Model], float] = "cost",
    seconds: float = 10.0,
    trials: int = 200,
    inputs: Arrays | None = None,
    shapes: Shapes | None = None,
    device: str = "auto",
    optimize: str = "none",
    seed: int = 0,
) -> Found:
    """Drops, moves and restores passes for as long as that helps, within `seconds` and `trials`.

    `passes` is a list or a manager, by default the default pipeline. `by` is "cost" for the cost
    model, "time" to measure, or a function of a Model to minimize. An order whose outputs differ
    from the source's never wins.
    """
    source, settings = load(model), Settings(device, optimize)
    comparison.check_seconds(seconds)
    if not callable(by):
        check_choice("objective", by, ("cost", "time"))
    given = comparison.inputs_for([source], inputs, shapes)
    pool = pipelines.default() if passes is None else as_manager(passes)
    deadline, start = time.perf_counter() + seconds, tuple(enabled_passes(pool))

    def managed(order: Order) -> Found:
        manager = Found("searched", order, config=pool.config, repeat=True)
        manager.config.enable(*order)
        return manager

    def compared(variants: dict[str, Model], budget: float) -> Comparison:
        return comparison.compare(variants, inputs=given, seconds=budget, **vars(settings))

    def score(result: Model) -> float:
        if callable(by):
            return float(by(result))
        if by == "cost":
            return _modelled_ms(result, given, settings)
        pair = compared({"source": source, "candidate": result}, _MEASURING_SECONDS)
        return 1 / pair.frame.speedup[1]

    def agrees(result: Model) -> bool:
        return bool(compared({"source": source, "candidate": result}, 0).frame.agrees.all())

    climb = _Climb(lambda order: managed(order).run(source), score, agrees)
    climb.consider((pool,))  # With its nesting, so that the winner is never worse than it.
    first = climb.result
    orders = chain([start, ()], _neighbours(climb, start, random.Random(seed)))
    for order in progress(orders, "Searching", trials):
        is_spent = len(climb.rows) >= trials or time.perf_counter() >= deadline
        if is_spent and (climb.result is not None or len(climb.rows) > 2):
            break
        climb.consider(order)
    if climb.result is None:
        raise PasslabError(f"No order of the passes could be scored: {climb.rows[-1][-1]}")
    winner = managed(climb.best)
    winner.trials = frame(climb.rows, ["trial", "passes", "score", "nodes", "accepted", "note"])
    finalists = {"source": source, "start": first, "found": climb.result}
    winner.confirmation = compared(
        {name: m for name, m in finalists.items() if m}, _CONFIRMING_SECONDS
    )
    return winner


def _modelled_ms(model: Model, inputs: Arrays, settings: Settings) -> float:
    device = "cpu" if settings.device == "onnxruntime" else settings.device
    shapes = comparison.shapes_of({name: inputs[name] for name in model.inputs})
    program = compile(model, device=device, optimize=settings.optimize, shapes=shapes)
    return sum(map(estimated_ms, program.plans))


class _Climb:
    """The best order so far. Ties go to the smaller graph, and idle passes are dropped."""

    def __init__(
        self,
        run: Callable[[Order], Run],
        score: Callable[[Model], float],
        agrees: Callable[[Model], bool],
    ) -> None:
        self._run, self._score, self._agrees = run, score, agrees
        self._scores: dict[str, float] = {}  # Most orders lead to a graph that was seen before.
        self._checked: dict[str, bool] = {}
        self._rank = (math.inf, 0, 0)
        self.best: Order = ()
        self.result: Model | None = None
        self.tried: set[Order] = set()
        self.rows: list[tuple[Any, ...]] = []

    def consider(self, order: Order) -> None:
        self.tried.add(order)
        try:
            outcome = self._outcome(order)
        except PasslabError as error:
            outcome = math.nan, math.nan, False, str(error)
        self.rows.append((len(self.rows), tuple(item.name for item in order), *outcome))

    def _outcome(self, order: Order) -> tuple[float, float, bool, str]:
        run = self._run(order)
        result, key = run.model, graph_hash(run)
        if key not in self._scores:
            self._scores[key] = self._score(result)
        useful = fired(run)
        order = tuple(item for item in order if item.name in useful)
        rank = self._scores[key], result.node_count, len(enabled_passes(Manager("order", order)))
        if rank < self._rank and key not in self._checked:
            self._checked[key] = self._agrees(result)
        if math.isnan(rank[0]) or not self._checked.get(key, True):
            return math.nan, rank[1], False, "its outputs differ from the source's"
        if accepted := rank < self._rank:
            self._rank, self.best, self.result = rank, order, result
        return rank[0], rank[1], accepted, ""


def _neighbours(climb: _Climb, pool: Order, rng: random.Random) -> Iterator[Order]:
    """Untried orders one step from the best or from the start, until there are none."""
    while True:
        fresh = (o for base in (climb.best, pool) for o in _steps(base, pool, rng))
        order = next((each for each in fresh if each not in climb.tried), None)
        if order is None:
            return
        yield order


def _steps(order: Order, pool: Sequence[Pass], rng: random.Random) -> Iterator[Order]:
    """Each pass left out, and then each put in every place. Shorter orders are quicker to try."""
    yield from (order[:i] + order[i + 1 :] for i in reversed(range(len(order))))
    moves = [(item, place) for item in pool for place in range(len(order) + 1)]
    for item, place in rng.sample(moves, len(moves)):
        rest = tuple(each for each in order if each is not item)
        yield (*rest[:place], item, *rest[place:])
