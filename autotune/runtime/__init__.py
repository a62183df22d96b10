"""CUDA and OpenCL devices: compiling, memory, launching and timing."""
