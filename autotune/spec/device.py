"""What the generator and the search may know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # "cuda" or "opencl"
    name: str
    compute_units: int
    max_threads: int  # in a block
    shared_bytes: int  # for a block
    cache_bytes: int  # last level
    clock_hz: float
    bytes_per_second: float
    is_cpu: bool = False
    vector_lanes: int = 1  # float32 lanes of a CPU register
    capability: int = 0  # of a card whose kernels may have PTX: 90 for 9.0
    driver: str = ""
    has_float64: bool = True

    @property
    def has_mma(self) -> bool:
        """`mma.sync` for every type but fp8, `ldmatrix` and `cp.async`."""
        return self.capability >= 80

    @property
    def has_fast_tf32(self) -> bool:
        """Over three times the float32 rate. The other cards with tensor cores have once or twice that rate."""
        return self.capability in (80, 90, 100, 103)

    @property
    def has_fp8(self) -> bool:
        """On its tensor cores."""
        return self.kind == "cuda" and self.capability >= 89

    @property
    def has_wgmma(self) -> bool:
        return self.kind == "cuda" and self.capability == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.kind == "cuda" and self.capability >= 90

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.has_wgmma else ''}"
