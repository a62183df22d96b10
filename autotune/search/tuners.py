"""Tuners propose the configs to measure next."""

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from autotune.schedule.space import Candidate, Space
from autotune.search.acquisition import by_acquisition
from autotune.search.cost_model import CostModel
from autotune.spec.integers import ceil_div

Times = Mapping[Candidate, float]  # the fastest first

_RANDOM_SHARE = 0.05
_NEIGHBOUR_SHARE = 0.45
_GENERATIONS = 2
_CHILDREN = 64
_PARENTS = 16
_PLAUSIBLE = 2  # a schedule gets first trials if its estimate is within this factor of the best
_FIRST_TRIALS = 3
_TRIALS_OF_A_SHAPE = 3
_LEAST_LEADERS = 4  # measured configs, before their neighbours are worth a trial
_EARLY_TRIALS = 12
_TILE_TRIALS = 16  # go to different tiles, before variants of one count as something new
_SETTLED_TRIALS = 32
_DESCENTS = 4
_FEW_DESCENTS = 2  # for a short search, such as that at each point of a range
_BRIEF_BATCH = 4
_DESCENT_STEPS = 3
_ESTIMATE_ERROR = 1.25
_LEADERS = 4
_EVOLVED_SHARE = 0.06  # once settled
_MOST_AWAITED = 32


def _family(candidate: Candidate) -> object:
    """The same for a template and for a sketch that has its structure."""
    kinds = tuple(type(stage) for stage in candidate.plan.stages if not stage.output.is_constant)
    return kinds if candidate.schedule.is_generated else candidate.schedule.name


def _launch_shape(candidate: Candidate, with_traffic: bool) -> object:
    traffic = candidate.plan.features["cache_bytes"] if with_traffic else None
    return _family(candidate), candidate.plan.launch_shape, traffic


class GridTuner:
    """Walks the space in order. Other tuners end this way too, which is how a small space runs out."""

    uses_model = False

    def __init__(
        self,
        space: Space,
        rng: random.Random,
        model: CostModel,
        hints: Sequence[Candidate],
        starts: Sequence[Candidate] = (),
        claim: Callable[[Candidate], bool] = lambda _: True,
    ) -> None:
        """`hints` are the winners of other tasks. `claim` refuses a config that another tuner has taken."""
        self._space, self._rng, self._model, self._hints = space, rng, model, hints
        self._starts, self._claim = starts, claim
        self._grid = space.grid()
        self._is_surveyed: bool | None = None  # a point of a range, at which other points' winners have been timed
        self._seen: set[object] = set()
        self._families: Counter[object] = Counter()
        self._launched: Counter[object] = Counter()
        self._latest: deque[Candidate] = deque(maxlen=_MOST_AWAITED)
        self._neighbours = lru_cache(4 * _LEADERS)(space.neighbours)  # leaders last for many batches

    def propose(self, count: int, measured: Times) -> list[Candidate]:
        """New configs, its starts and the default first. Fewer than `count` means that none is left."""
        if self._is_surveyed is None:
            self._is_surveyed = bool(self._space.task.point and measured)
        batch = self._take([*self._starts, self._space.default], count)
        batch += self._choose(count - len(batch), measured) if len(batch) < count else []
        return batch + self._take(self._grid, count - len(batch))

    def mark_tried(self, candidate: Candidate) -> None:
        self._seen.update((candidate.key, candidate.kernels))
        self._launched.update(_launch_shape(candidate, with_traffic) for with_traffic in (False, True))
        self._families[_family(candidate)] += 1
        self._latest.append(candidate)

    def _is_new(self, candidate: Candidate) -> bool:
        return candidate.key not in self._seen and candidate.kernels not in self._seen

    def _choose(self, count: int, measured: Times) -> list[Candidate]:
        return []

    def _take(self, candidates: Iterable[Candidate], count: int) -> list[Candidate]:
        def unseen() -> Iterator[Candidate]:
            for candidate in candidates:
                if self._is_new(candidate):
                    self.mark_tried(candidate)
                    if self._claim(candidate):
                        yield candidate

        return list(itertools.islice(unseen(), count))


class RandomTuner(GridTuner):
    def _choose(self, count: int, measured: Times) -> list[Candidate]:
        return self._take(self._space.sample(self._rng, 4 * count), count)


class ModelTuner(RandomTuner):
    """Evolves configs under the cost model. Once the search has settled, it mostly looks around the fastest."""

    uses_model = True

    def _choose(self, count: int, measured: Times) -> list[Candidate]:
        rng, space, fastest = self._rng, self._space, list(measured)
        adapted = (space.adapt(hint.schedule.name, hint.knobs) for hint in self._hints[-48:])
        # With many tasks in turns, proposing takes longer than measuring.
        is_brief = count <= _BRIEF_BATCH and len(fastest) < _LEAST_LEADERS
        seeds = self._ranked([*(space.first_suggestions if is_brief else space.suggestions), *filter(None, adapted)])
        if len(fastest) < _EARLY_TRIALS:
            descents = _FEW_DESCENTS if is_brief or space.task.point else _DESCENTS
            seeds = self._ranked([*self._descend(list(itertools.islice(self._varied(seeds), descents))), *seeds])
        if self._is_surveyed and fastest:  # the anchors have explored, and here a few trials must pay at once
            batch = self._take(self._varied(self._plausible([*seeds, *self._around(fastest)])), count - count // 3)
            return batch + self._take(self._ranked(space.neighbours(fastest[0])), count - len(batch))
        batch = self._take(self._openings(seeds), count)
        is_settled = fastest and self._families.total() >= _SETTLED_TRIALS
        batch += self._take(self._overlooked(), min(count - len(batch), ceil_div(count, 4))) if is_settled else []
        slots = [rng.random() for _ in range(count - len(batch))]
        batch += super()._choose(sum(slot < _RANDOM_SHARE for slot in slots), measured)
        if is_settled:
            nearby = self._ranked([*self._around(fastest), *seeds[:_PARENTS]])
            timed = {candidate.key for candidate in fastest}
            acquired = by_acquisition(nearby, measured, [c for c in self._latest if c.key not in timed], self._model)
            batch += self._take(acquired, sum(slot >= _RANDOM_SHARE + _EVOLVED_SHARE for slot in slots))
        elif len(fastest) >= _LEAST_LEADERS and slots:
            leaders = [fastest[0], *fastest[:3]]
            neighbours = self._ranked(self._children(leaders, _CHILDREN, (1, 1, 2)))
            # Not simply the top ones: the model cannot yet know a knob that no trial has moved.
            lottery = sorted(enumerate(neighbours), key=lambda ranked: (ranked[0] + 3) * rng.random())
            batch += self._take((each for _, each in lottery), sum(slot > 1 - _NEIGHBOUR_SHARE for slot in slots))
        batch += self._take(self._varied(seeds), count - len(batch)) if is_brief else []
        if len(batch) < count:
            batch += self._take(self._varied(self._evolve(seeds, fastest)), count - len(batch))
        return batch

    def _plausible(self, candidates: list[Candidate]) -> list[Candidate]:
        ranked = self._ranked(candidates)
        predicted = self._model.predict([each.plan for each in ranked])
        return [each for each, own in zip(ranked, predicted, strict=True) if own <= _ESTIMATE_ERROR * predicted[0]]

    def _openings(self, seeds: list[Candidate]) -> Iterator[Candidate]:
        """A few sound configs of each kind of plan that could win, before any is written off."""
        bar = _PLAUSIBLE * self._space.default.plan.estimated_seconds
        for candidate in self._varied(seeds):
            if self._families[_family(candidate)] < _FIRST_TRIALS and candidate.plan.estimated_seconds <= bar:
                yield candidate

    def _overlooked(self) -> Iterator[Candidate]:
        """Suggested launch shapes that the estimate rates well, and that the model may have written off untried."""
        suggestions = self._space.suggestions
        for candidate in suggestions:
            is_close = candidate.plan.estimated_seconds <= _ESTIMATE_ERROR * suggestions[0].plan.estimated_seconds
            if is_close and not self._launched[_launch_shape(candidate, with_traffic=True)]:
                yield candidate

    def _around(self, fastest: list[Candidate]) -> Iterator[Candidate]:
        """A few steps from the fastest configs and the fastest launch shapes, and mixtures of the two.

        A rival shape often trails only because it lacks what the leader has learnt of its other knobs.
        """
        rng, shapes = self._rng, dict[object, Candidate]()
        for candidate in fastest:
            shapes.setdefault(_launch_shape(candidate, with_traffic=True), candidate)
        rivals = list(shapes.values())[: 2 * _LEADERS]
        leaders = list(dict.fromkeys([*fastest[:_LEADERS], *rivals[:_LEADERS]]))
        for leader in leaders:
            yield from self._neighbours(leader)
        yield from self._children([fastest[0], *leaders], _CHILDREN, (2, 2, 3))
        for _ in range(_CHILDREN):
            leader, rival = rng.choice(fastest[:_LEADERS]), rng.choice(rivals)
            lent = {name: value for name, value in leader.knobs.items() if rng.random() < 0.5}
            if mixture := self._space.adapt(rival.schedule.name, rival.knobs | lent):
                yield mixture

    def _descend(self, starts: list[Candidate]) -> list[Candidate]:
        """Where the model's steepest path leads from each. Suggestions are sound, but not fitted to the shape."""
        for _ in range(_DESCENT_STEPS):
            choices = (self._ranked([start, *self._space.neighbours(start)]) for start in starts)
            starts = list({ranked[0].key: ranked[0] for ranked in choices if ranked}.values())
        return starts

    def _evolve(self, seeds: list[Candidate], fastest: Sequence[Candidate]) -> list[Candidate]:
        population = self._ranked([*seeds[:_PARENTS], *self._space.sample(self._rng, _CHILDREN // 2)])
        for _ in range(_GENERATIONS):
            parents = [*itertools.islice(self._varied(population), _PARENTS), *fastest[: _PARENTS // 2]]
            population = self._ranked([*population[: 3 * _PARENTS], *self._children(parents, _CHILDREN, (1, 2, 3))])
        return population

    def _children(self, parents: Sequence[Candidate], count: int, changes: tuple[int, ...]) -> list[Candidate]:
        rng = self._rng
        children = (self._space.mutate(rng.choice(parents), rng, rng.choice(changes)) for _ in range(count) if parents)
        return [child for child in children if child]

    def _ranked(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        fresh = list({each.kernels: each for each in reversed(list(candidates)) if self._is_new(each)}.values())
        predicted = self._model.predict([candidate.plan for candidate in fresh])
        return [fresh[position] for position in sorted(range(len(fresh)), key=predicted.__getitem__)]

    def _varied(self, ranked: list[Candidate]) -> Iterator[Candidate]:
        """In order, but last come those that launch the shape of a better one, or of several trials already."""
        shapes = {shape for shape, count in self._launched.items() if count >= _TRIALS_OF_A_SHAPE}
        repeats, has_tried_tiles = [], self._families.total() > _TILE_TRIALS
        for candidate in ranked:
            if (shape := _launch_shape(candidate, with_traffic=has_tried_tiles)) in shapes:
                repeats.append(candidate)
            else:
                shapes.add(shape)
                yield candidate
        yield from repeats


TUNERS = {"xgb": ModelTuner, "random": RandomTuner, "grid": GridTuner}
