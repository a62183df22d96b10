"""A sketch in the making."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from autotune.codegen.plan import Stage
from autotune.language.definition import Definition
from autotune.language.expr import Access, Expr, Tensor, accesses, in_order
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo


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

    @staticmethod
    def of(definition: Definition, device: DeviceInfo) -> "Draft":
        return Draft(definition, device, tuple(tensor for tensor in in_order(definition.outputs) if tensor.body))

    def is_output(self, tensor: Tensor) -> bool:
        return any(output.name == tensor.name for output in self.definition.outputs)

    def is_marked(self, decision: str, tensor: Tensor) -> bool:
        return (decision, tensor.name) in self.marks

    def readers(self, tensor: Tensor) -> dict[Tensor, list[Access]]:
        reads = {
            each: [read for read in accesses(body_of(each)) if read.tensor.name == tensor.name] for each in self.pending
        }
        return {reader: own for reader, own in reads.items() if own}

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

    def placing(self, part: Part) -> "Draft":
        return replace(self, pending=self.pending[1:], parts=(*self.parts, part))


Rule = Callable[[Draft], Iterable[Draft]]  # nothing where it does not apply; several drafts for a choice


def body_of(tensor: Tensor) -> Expr:
    assert tensor.body is not None
    return tensor.body
