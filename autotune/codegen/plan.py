"""A plan: the stages that compute a definition. Legality, features and code are all read from it."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Protocol

from autotune.codegen.profile import Profile
from autotune.language.definition import Definition
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import walking_a_definition
from autotune.spec.integers import dense_strides
from autotune.spec.program import Buffer, Launch, Program, Role
from autotune.spec.sizes import Sizes, estimate, estimated_at, highest, setting, variables

# When a kernel lets the next one start its set-up, on devices with dependent launch.
OVERLAPS = ("exit", "start", "end")

_ROOFLINE_TERMS = ("arithmetic", "cache", "memory", "latency")


class Emitted(Protocol):
    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that the kernel reads or writes."""

    def launch(self) -> Launch: ...


class Stage(Protocol):
    """One kernel: a frozen dataclass, whose numeric fields are its knobs. It may have `traits` for the cost model."""

    def __hash__(self) -> int: ...

    @property
    def output(self) -> Tensor: ...

    def profile(self, device: DeviceInfo) -> Profile:
        """Raises `Illegal` where the stage cannot be generated."""

    def emit(self, device: DeviceInfo, overlap: str | None) -> Emitted: ...


class Plan:
    """Constructing one checks that it is legal on the device. That of a range is estimated at a `point` of it."""

    def __init__(
        self,
        definition: Definition,
        device: DeviceInfo,
        stages: Sequence[Stage],
        overlap: str | None,
        point: Sizes | None = None,
    ) -> None:
        self.definition, self.device, self.stages, self.overlap = definition, device, tuple(stages), overlap
        self.point = point
        self._timed: list[tuple[Stage, Profile, dict[str, float]]] = []
        for stage in stages:
            profile = stage.profile(device).estimated()
            profile.check(device)
            if point:
                with setting(estimated_at, point):
                    profile = stage.profile(device).estimated()
            if not self._is_prepared(stage):
                self._timed.append((stage, profile, profile.analysis(device)))
        self.estimated_seconds = sum(analysis["seconds"] for _, _, analysis in self._timed)

    def at(self, point: Sizes) -> "Plan":
        return Plan(self.definition, self.device, self.stages, self.overlap, point)

    @cached_property
    def features(self) -> dict[str, float]:
        """Named numbers for the cost model. The slowest stage is described in full."""
        total = self.estimated_seconds
        slowest, profile, analysis = max(self._timed, key=lambda timed: timed[2]["seconds"])
        features = profile._asdict() | analysis | {f"{term}_share": analysis[term] / total for term in _ROOFLINE_TERMS}
        with setting(estimated_at, self.point):
            sizes = {"flops": self.definition.flops, "bytes": self.definition.nbytes} | getattr(slowest, "traits", {})
            features |= {name: estimate(size) for name, size in sizes.items()}
        features |= {
            f"is_{type(slowest).__name__}": 1,
            "stages": len(self._timed),
            "estimate": total,
            **{f"overlap_{each}": self.overlap == each for each in OVERLAPS},
        }
        features.update(_knobs(slowest, "knob"))  # under one name, so that what one core shows serves the others
        for stage, own, _ in self._timed if len(self._timed) > 1 else ():
            prefix = f"{type(stage).__name__}.{stage.output.name}"
            features.update([(f"{prefix}.blocks", own.blocks), *_knobs(stage, prefix)])
        return features

    @property
    def launch_shape(self) -> tuple[float, ...]:
        """Of the slowest stage. Plans that share it are variants of one tiling."""
        return self.features["blocks"], self.features["threads"], self.features["registers"]

    def program(self, for_views: bool = False) -> Program:
        """That of a range is bound to the point."""
        program = self.for_views() if for_views else self.unbound()
        return program.at(self.point) if self.point else program

    def unbound(self) -> Program:
        """With a range's sizes as variables, for dense arrays."""
        views = (each for each in self.definition.inputs + self.definition.outputs if each.layout)
        pairs = (pair for each in views for pair in zip(each.layout, (0, *dense_strides(each.shape)), strict=False))
        dense = {name: value for size, value in pairs for name in variables(size)}
        return self.for_views().at(dense) if dense else self.for_views()

    @walking_a_definition()
    def for_views(self) -> Program:
        """With the layouts of views as variables too."""
        definition = self.definition
        tensors = {tensor.name: tensor for tensor in definition.inputs + definition.outputs}
        in_place = {each.name: each.updates.name for each in definition.outputs if each.updates}
        prepare: list[Launch] = []
        run: list[Launch] = []
        for stage in self.stages:
            # With no overlap, configs that pack alike have equal launches for it, and share the result.
            is_prepared = self._is_prepared(stage)
            launch, used = _generate(stage, self.device, None if is_prepared else self.overlap)
            tensors = tensors | used
            (prepare if is_prepared else run).append(launch.renamed(in_place) if in_place else launch)
        buffers = (Buffer(n, t.nbytes, self._role(t), t.updates.name if t.updates else "") for n, t in tensors.items())
        return Program(tuple(buffers), tuple(prepare), tuple(run))

    def _is_prepared(self, stage: Stage) -> bool:
        """An output is written in every call, even if it reads nothing."""
        return stage.output.is_constant and self._role(stage.output) != "output"

    def _role(self, tensor: Tensor) -> Role:
        if any(tensor.name == output.name for output in self.definition.outputs):
            return "output"
        if any(tensor is output.updates for output in self.definition.outputs):
            return "updated"
        if tensor.by_value:
            return "scalar"
        if tensor.body is None:
            return "constant" if tensor.is_constant else "input"
        return "packed" if tensor.is_constant else "scratch"


def _knobs(stage: Stage, prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in vars(stage).items():
        if isinstance(value, int):
            yield f"{prefix}.{name}", value
        elif type(value) is tuple:
            parts = enumerate(map(highest, value))
            yield from ((f"{prefix}.{name}{at}", part) for at, part in parts if isinstance(part, int | float))


@lru_cache(maxsize=128)  # candidates often share their packing and transform stages
def _generate(stage: Stage, device: DeviceInfo, overlap: str | None) -> tuple[Launch, dict[str, Tensor]]:
    builder = stage.emit(device, overlap)
    return builder.launch(), builder.tensors
