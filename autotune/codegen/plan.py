"""A plan: the stages that compute a definition. Legality, features and code are all read from it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Protocol

from autotune.codegen.profile import Profile
from autotune.language.definition import Definition
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.program import Buffer, Launch, Program, Role

# When a kernel lets the next one start its set-up, on devices with dependent launch.
OVERLAPS = ("exit", "start", "end")

_ROOFLINE_TERMS = ("arithmetic", "cache", "memory", "latency")


class Emitted(Protocol):
    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that the kernel reads or writes."""

    def launch(self) -> Launch: ...


class Stage(Protocol):
    """One kernel: a frozen dataclass, whose numeric fields are its knobs."""

    def __hash__(self) -> int: ...

    @property
    def output(self) -> Tensor: ...

    def profile(self, device: DeviceInfo) -> Profile:
        """Raises `Illegal` where the stage cannot be generated."""

    def emit(self, device: DeviceInfo, overlap: str | None) -> Emitted: ...


class Plan:
    """Constructing one checks that it is legal on the device."""

    def __init__(
        self, definition: Definition, device: DeviceInfo, stages: Sequence[Stage], overlap: str | None
    ) -> None:
        self.definition, self.device, self.stages, self.overlap = definition, device, tuple(stages), overlap
        self._timed: list[tuple[Stage, Profile, dict[str, float]]] = []
        for stage in stages:
            profile = stage.profile(device)
            profile.check(device)
            if not stage.output.is_constant:
                self._timed.append((stage, profile, profile.analysis(device)))
        self.estimated_seconds = sum(analysis["seconds"] for _, _, analysis in self._timed)

    @cached_property
    def features(self) -> dict[str, float]:
        """Named numbers for the cost model. The slowest stage is described in full."""
        total = self.estimated_seconds
        slowest, profile, analysis = max(self._timed, key=lambda timed: timed[2]["seconds"])
        features = profile._asdict() | analysis | {f"{term}_share": analysis[term] / total for term in _ROOFLINE_TERMS}
        features |= {
            f"is_{type(slowest).__name__}": 1,
            "stages": len(self._timed),
            "estimate": total,
            "flops": self.definition.flops,
            "bytes": self.definition.nbytes,
            "overlap": OVERLAPS.index(self.overlap) if self.overlap else -1,
        }
        for stage, own, _ in self._timed:
            prefix = f"{type(stage).__name__}.{stage.output.name if len(self._timed) > 1 else ''}"
            features[f"{prefix}.blocks"] = own.blocks
            for name, value in vars(stage).items():
                if isinstance(value, int):
                    features[f"{prefix}.{name}"] = value
                elif type(value) is tuple:
                    features.update((f"{prefix}.{name}{i}", part) for i, part in enumerate(value))
        return features

    def program(self) -> Program:
        definition = self.definition
        tensors = {tensor.name: tensor for tensor in definition.inputs + definition.outputs}
        prepare: list[Launch] = []
        run: list[Launch] = []
        for stage in self.stages:
            launch, used = _generate(stage, self.device, self.overlap)
            tensors = tensors | used
            if stage.output.is_constant:
                prepare.append(replace(launch, dependent=False))
            else:
                run.append(launch)
        buffers = (Buffer(name, tensor.nbytes, self._role(tensor)) for name, tensor in tensors.items())
        return Program(tuple(buffers), tuple(prepare), tuple(run))

    def _role(self, tensor: Tensor) -> Role:
        if any(tensor.name == output.name for output in self.definition.outputs):
            return "output"
        if tensor.body is None:
            return "constant" if tensor.is_constant else "input"
        return "packed" if tensor.is_constant else "scratch"


@lru_cache(maxsize=128)  # candidates often share their packing and transform stages
def _generate(stage: Stage, device: DeviceInfo, overlap: str | None) -> tuple[Launch, dict[str, Tensor]]:
    builder = stage.emit(device, overlap)
    return builder.launch(), builder.tensors
