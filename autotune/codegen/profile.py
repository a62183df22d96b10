"""What a stage will use, counted without building its IR, and a roofline estimate from that."""

import math
from typing import NamedTuple

from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div, round_up
from autotune.spec.sizes import Size, estimate, estimated_at

# Typical of recent GPUs and CPUs. The estimate only has to rank: the cost model learns the rest.
_REGISTERS_PER_UNIT = 65536
_THREADS_PER_UNIT = 2048
_SHARED_PER_UNIT_OPENCL = 96 << 10
_GPU_LATENCY_CYCLES = 700
_GPU_LAUNCH_CYCLES = 2500
_GPU_CACHE_BYTES_PER_CYCLE = 60
_CPU_LAUNCH_CYCLES = 30000
_CPU_CACHE_BYTES_PER_CYCLE = 24

MOST_STATEMENTS = 600  # that an OpenCL kernel unrolls: compile time grows faster than their number


class Illegal(Exception):
    """A config breaks a constraint or a limit of the device. The message names which."""


def require(condition: object, reason: str) -> None:
    if not condition and not estimated_at.get():  # a range's config is legal or not for all of it
        raise Illegal(reason)


class Profile(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    registers: int  # for a thread
    math_cycles: float  # for a block that has a compute unit to itself
    cache_bytes: float  # that a block moves from and to the last-level cache
    memory_bytes: float  # that the kernel moves in all
    round_trips: float  # to memory, that a block waits for one after another
    useful: float = 1.0  # the share of the work that is not padding
    access_bytes: int = 16  # of one global load
    busy_warps: int = 8  # that keep a compute unit's arithmetic busy
    epilogue_instructions: int = 0  # for each output, during which a block multiplies nothing
    cluster: int = 1

    def estimated(self) -> "Profile":
        """With numbers for its sizes."""
        return Profile(*map(estimate, self)) if Size in map(type, self) else self

    def check(self, device: DeviceInfo) -> None:
        if self.threads > device.max_threads:
            raise Illegal(f"more than the device's {device.max_threads} threads a block")
        if self.shared_bytes > device.shared_bytes:
            raise Illegal(f"more than the device's {device.shared_bytes} bytes of shared memory")
        require(self.blocks < 1 << 31, "more than 2^31 blocks")
        require(device.is_cpu or self.registers <= register_limit(self.threads), "too many registers")

    def resident_blocks(self, device: DeviceInfo) -> int:
        if device.is_cpu:
            return 1
        shared = device.shared_bytes + 1024 if device.kind == "cuda" else _SHARED_PER_UNIT_OPENCL
        threads = round_up(self.threads, 32)
        by_registers = _REGISTERS_PER_UNIT // (128 * round_up(self.registers, 8)) * 128 // threads
        return max(1, min(32, _THREADS_PER_UNIT // threads, by_registers, shared // (self.shared_bytes + 1024)))

    def usable_units(self, device: DeviceInfo) -> int:
        """A cluster lies within one group of about 16 compute units, and the groups differ, so some units stay idle."""
        if self.cluster <= 2:
            return device.compute_units
        return max(self.cluster, device.compute_units * 10 // 11 * (16 - 16 % self.cluster) // 16)

    def analysis(self, device: DeviceInfo) -> dict[str, float]:
        """Occupancy and the roofline's terms, in seconds."""
        units = self.usable_units(device)
        per_unit = ceil_div(self.blocks, units)
        resident = self.resident_blocks(device)
        warps = min(resident, per_unit) * ceil_div(self.threads, 32)
        cycle = 1 / device.clock_hz
        arithmetic = per_unit * self.math_cycles * cycle
        memory = self.memory_bytes / device.bytes_per_second
        if device.is_cpu:
            cache = per_unit * self.cache_bytes / _CPU_CACHE_BYTES_PER_CYCLE * cycle
            latency, launch = 0.0, _CPU_LAUNCH_CYCLES * cycle
        else:
            arithmetic *= max(1, self.busy_warps / warps) ** 0.7
            cache = per_unit * self.cache_bytes / _GPU_CACHE_BYTES_PER_CYCLE * cycle
            latency = ceil_div(per_unit, resident) * self.round_trips * _GPU_LATENCY_CYCLES * cycle
            launch = _GPU_LAUNCH_CYCLES * cycle
        return {
            "resident_blocks": resident,
            "blocks_per_unit": per_unit,
            "spare_blocks": resident - per_unit,  # the next kernel's blocks can start in their place
            "rounds": ceil_div(per_unit, resident),
            "warps": warps,
            "waves": self.blocks / (units * resident),
            "last_wave_fill": self.blocks / (device.compute_units * per_unit),
            "arithmetic": arithmetic,
            "cache": cache,
            "memory": memory,
            "latency": latency,
            "seconds": launch + math.hypot(arithmetic, cache, memory, latency),
        }


def register_limit(threads: int) -> int:
    """For a thread. Warps are dealt to four register files."""
    return min(255, _REGISTERS_PER_UNIT // round_up(threads, 128) // 8 * 8)
