"""A sketch in the making."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.codegen.plan import Stage
from autotune.language.definition import Definition
from autotune.language.expr import Access, Expr, Tensor, accesses, in_order
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo

FUSED = ".fused"  # ends the kind of a part that computes several tensors


@dataclass(frozen=True, eq=False)
class Part:
    """The kernels that compute one tensor."""

    tensor: Tensor
    kind: str
    stages: Callable[[Knobs], Sequence[Stage]]
    suggest: Callable[[], Iterable[Config]]


@dataclass(frozen=True, eq=False)
class Draft:
    """Tensors go by name: a read may still point at an earlier form of the one that it means."""

    definition: Definition
    device: DeviceInfo
    pending: tuple[Tensor, ...]  # each after those that it reads
    parts: tuple[Part, ...] = ()
    marks: frozenset[tuple[str, str]] = frozenset()  # (a decision, the tensor that it is about)
    trace: tuple[str, ...] = ()
    fuses_outputs: bool = False  # whether a contraction's kernel also computes all its element-wise readers
    fuses_statistics: bool = False  # whether a row stays in one kernel, which also writes its statistics

    @staticmethod
    def of(definition: Definition, device: DeviceInfo) -> "Draft":
        return Draft(definition, device, tuple(tensor for tensor in in_order(definition.outputs) if tensor.body))

    def is_output(self, tensor: Tensor) -> bool:
        return any(output.name == tensor.name for output in self.definition.outputs)

    def is_marked(self, decision: str, tensor: Tensor) -> bool:
        return (decision, tensor.name) in self.marks

    def readers(self, tensor: Tensor) -> dict[Tensor, list[Access]]:
        return self._reads.get(tensor.name, {})

    @cached_property
    def _reads(self) -> dict[str, dict[Tensor, list[Access]]]:
        found: dict[str, dict[Tensor, list[Access]]] = {}
        for reader in self.pending:
            for read in accesses(body_of(reader)):
                found.setdefault(read.tensor.name, {}).setdefault(reader, []).append(read)
        return found

    def fresh_name(self, tensor: Tensor, word: str) -> str:
        taken = {each.name for each in (*self.pending, *(part.tensor for part in self.parts))}
        return next(name for n in range(len(taken) + 1) if (name := f"{tensor.label}_{word}{n or ''}") not in taken)

    def noting(self, note: str) -> "Draft":
        return replace(self, trace=(*self.trace, note))

    def marking(self, decision: str, tensor: Tensor) -> "Draft":
        return replace(self, marks=self.marks | {(decision, tensor.name)})

    def replacing(self, tensor: Tensor, *others: Tensor) -> "Draft":
        return replace(
            self, pending=tuple(new for old in self.pending for new in (others if old is tensor else (old,)))
        )

    def placing(self, part: Part, others: Collection[str] = ()) -> "Draft":
        """The part computes the next tensor, and those that `others` names."""
        pending = tuple(tensor for tensor in self.pending[1:] if tensor.name not in others)
        return replace(self, pending=pending, parts=(*self.parts, part))


Rule = Callable[[Draft], Iterable[Draft]]  # nothing where it does not apply; several drafts for a choice


def body_of(tensor: Tensor) -> Expr:
    assert tensor.body is not None
    return tensor.body
