"""Finds the fastest way to run a product, by timing each way as it would run in a model.

A short product's speed depends on how it overlaps its neighbours. So a trial goes through several layers'
matrices, one after another, with a norm between. Its real neighbours are other kernels, though, so the
fastest few of a small step can be timed again within that step.
"""

import functools
import logging
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moray_kernels.cuda.card import Card
from moray_kernels.cuda.packing import PackedMatrix
from moray_kernels.cuda.tuning import LONGEST_TIMED, Tuner

Way = TypeVar("Way")
Key = tuple[object, ...]

CHAINED = 8
"""Layers in a trial of short products."""

_FINALISTS, _RUNNERS_UP = 12, 3

_log = logging.getLogger(__name__)

Prepare = Callable[[], Sequence[Callable[[Way], object]]]
"""Makes a launcher for each layer."""


@dataclass
class _Choice(Generic[Way]):
    way: Way
    finalists: Sequence[Way]


class Contest:
    def __init__(self, card: Card, tuner: Tuner) -> None:
        self._card = card
        self._tuner = tuner
        self._matrices: defaultdict[object, list[weakref.ref[PackedMatrix]]] = defaultdict(list)
        self._choices: dict[Key, _Choice[Any]] = {}
        self._met: dict[Key, _Choice[Any]] = {}

    def register(self, matrix: PackedMatrix) -> None:
        self._matrices[matrix.kind].append(weakref.ref(matrix))

    def layers_like(self, matrix: PackedMatrix, most: int) -> list[PackedMatrix]:
        return [other for ref in self._matrices[matrix.kind] if (other := ref())][:most] or [matrix]

    def random(self, rows: int, width: int) -> Tensor:
        """Made-up tokens: the real ones may be padding, which all goes to the same experts."""
        device = self._card.device
        return torch.randn(
            (rows, width), dtype=torch.bfloat16, device=device, generator=torch.Generator(device)
        )

    def choose(
        self, key: Key, tokens: int, list_ways: Callable[[], Sequence[Way]], prepare: Prepare[Way]
    ) -> Way:
        """A key's ways are listed and timed only once."""
        choice: _Choice[Way] | None = self._choices.get(key)
        if not choice:
            ways = list_ways()
            if not (ranked := self.ranking(" ".join(map(str, key)), tokens, ways, prepare)):
                return ways[0]
            choice = self._choices[key] = _Choice(ranked[0], ranked[:_FINALISTS])
        self._met[key] = choice
        return choice.way

    def choose_within(self, key: Key, ways: Sequence[Way]) -> Way:
        """For ways that differ only in how they overlap: the first, until `tune_within` has timed them."""
        choice: _Choice[Way] = self._choices.setdefault(key, _Choice(ways[0], ways))
        self._met[key] = choice
        return choice.way

    def tune_within(self, step: Callable[[], object]) -> None:
        """For each choice that `step` meets in turn, keeps the finalist that makes all of it fastest.

        The best few of each then meet again, since their neighbours have changed.
        """
        while True:
            met = self._met_by(step)
            undecided = [key for key, choice in met.items() if len(choice.finalists) > 1]
            if not undecided:
                return
            key = min(undecided, key=lambda key: len(met[key].finalists) <= _RUNNERS_UP)
            among = zlib.crc32(str(list(met)).encode())
            self._decide(f"{len(met[key].finalists)} of {key} among {among}", met[key], step)

    def _met_by(self, step: Callable[[], object]) -> dict[Key, _Choice[Any]]:
        """These change with each decision, since some ways have choices of their own."""
        known, self._met = len(self._choices), {}
        step()
        # Timing a new choice meets others, which the step may not.
        return dict(self._met) if len(self._choices) == known else self._met_by(step)

    def _decide(self, key: str, choice: _Choice[Way], step: Callable[[], object]) -> None:
        def trial(way: Way) -> None:
            choice.way = way
            step()

        ranked = self._fastest_first(key, choice.finalists, lambda: trial)
        choice.way, choice.finalists = ranked[0], ranked[:_RUNNERS_UP] if len(ranked) > _RUNNERS_UP else ()

    def ranking(self, key: str, tokens: int, ways: Sequence[Way], prepare: Prepare[Way]) -> Sequence[Way]:
        """Fastest first, or the guess alone. Empty if they would have to be timed inside a capture."""
        if len(ways) == 1 or tokens > LONGEST_TIMED:
            return ways[:1]
        if not self._tuner.knows(key, [*map(repr, ways)]):
            if self._tuner.stopped:
                _log.warning("%s was not tuned at start, so it runs on a guess", key)
                return ways[:1]
            if torch.cuda.is_current_stream_capturing():
                return ()

        def make_chain() -> Callable[[Way], None]:
            token, weight = self.random(1, 2048), torch.ones(2048, device=self._card.device)
            layers = prepare()

            def chain(way: Way) -> None:
                for launch in layers:
                    self._card.run("add_rms_norm", token, None, weight, 1e-5, token)
                    launch(way)

            return chain

        return self._fastest_first(key, ways, make_chain)

    def _fastest_first(
        self, key: str, ways: Sequence[Way], make_trial: Callable[[], Callable[[Way], None]]
    ) -> list[Way]:
        """Nothing is made if the times are known."""
        named = {repr(way): way for way in ways}

        def trials() -> dict[str, Callable[[], None]]:
            trial = make_trial()
            return {name: functools.partial(trial, way) for name, way in named.items()}

        times = self._tuner.times(key, named, trials)
        return [named[name] for name in sorted(times, key=times.__getitem__)]
