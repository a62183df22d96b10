"""Runs generated CUDA source on the CPU, with its inline PTX emulated. docs/architecture.md says how far."""

from cuda_emulator.checking import complaint, emulated_failures
from cuda_emulator.compiling import COMPILER
from cuda_emulator.errors import EmulationError
from cuda_emulator.launching import run_program

__all__ = ["COMPILER", "EmulationError", "complaint", "emulated_failures", "run_program"]
