"""A program as CUDA C++ behind a C interface. It launches as `runtime/cuda_kernel.py` does."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from autotune.spec.device import DeviceInfo
from autotune.spec.integers import round_up
from autotune.spec.program import ALIGNMENT, Launch, Program, Role, TensorMap

_PART_ALIGNMENT = 256  # of the buffers that share the packed or the scratch memory
_POOLS: tuple[Role, ...] = ("packed", "scratch")
_DATA_TYPES = {"float32": "FLOAT32", "tf32": "TFLOAT32", "float16": "FLOAT16", "bfloat16": "BFLOAT16"}

_LAUNCH_HELPERS = f"""\
#define AUTOTUNE_TRY(call) do {{ if (const cudaError_t error = (call)) return error; }} while (0)

static bool is_usable(const void* buffer) {{ return buffer && (size_t)buffer % {ALIGNMENT} == 0; }}

static cudaError_t launch(const void* kernel, void** arguments, dim3 grid, dim3 block, size_t shared_bytes,
                          unsigned cluster, bool is_dependent, cudaStream_t stream) {{
  cudaLaunchAttribute attributes[2] = {{}};
  unsigned count = 0;
  if (is_dependent) {{  // the kernel itself waits for the one ahead, after its own set-up
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }}
  if (cluster > 1) {{
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {{cluster, 1, 1}};
  }}
  const cudaLaunchConfig_t config = {{grid, block, shared_bytes, stream, attributes, count}};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}}
"""
_DRIVER_HELPER = """\
// Through the runtime, so that nothing has to link against the driver.
static void* driver_function(const char* name) {
  void* function = nullptr;
  return cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr) ? nullptr : function;
}
"""


def compile_options(device: DeviceInfo) -> list[str]:
    """For nvcc. A plain -arch would add portable PTX, which has no wgmma."""
    virtual = device.architecture.replace("sm_", "compute_")
    return [f"-gencode=arch={virtual},code={device.architecture}", "--prec-div=false"]


def header(name: str, program: Program, tensors: Mapping[str, Mapping[str, Any]], device: DeviceInfo) -> str:
    arrays = [
        f"//   {each.name}: {each.role}, {tensors[each.name]['dtype']}{list(tensors[each.name]['shape'])}"
        for each in program.with_role("input", "constant", "output")
    ]
    sizes = [
        f"#define {name.upper()}_{role.upper()}_BYTES ((size_t){_offsets(program, role)[1]}ULL)" for role in _POOLS
    ]
    return "\n".join(
        [
            f"// Build with: nvcc {' '.join(compile_options(device))} -c {name}.cu",
            "//",
            f"// All pointers are to device memory, aligned to {ALIGNMENT} bytes. The arrays are C-ordered:",
            *arrays,
            "",
            "#pragma once",
            "#include <cuda_runtime_api.h>",
            "",
            "// Neither memory needs initial values. One of size zero may be NULL.",
            *sizes,
            "",
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "",
            "// Fills `packed` from the constant arrays. Call it once, and again if they change.",
            f"{_signature(name, 'prepare', program)};",
            "",
            "// Enqueues one call. Calls that may overlap can share `packed`, but each needs its own `scratch`.",
            f"{_signature(name, 'run', program)};",
            "",
            "#ifdef __cplusplus\n}\n#endif\n",
        ]
    )


def source(name: str, program: Program) -> str:
    has_maps = any(isinstance(argument, TensorMap) for launch in program.launches for argument in launch.arguments)
    parts = [
        "#pragma nv_diag_suppress 177  // a kernel may leave a variable unused\n",
        *(_kernel(launch) for launch in program.launches),
        "#ifndef __CUDACC_RTC__  // NVRTC takes the kernels alone\n",
        "#include <cuda.h>\n" * has_maps + f'#include "{name}.h"\n',
        _LAUNCH_HELPERS,
        *[_DRIVER_HELPER] * has_maps,
        *(_launcher(launch) for launch in program.launches),
        _entry_point(name, "prepare", program),
        _entry_point(name, "run", program),
        "#endif\n",
    ]
    return "\n".join(parts)


def _kernel(launch: Launch) -> str:
    """Kept apart from the others, whose types, helpers and macros may have the same names."""
    # A header cannot open inside a namespace. Once it has been read out here, its guard empties it in there.
    includes = re.findall(r"^[ \t]*#[ \t]*include\b.*\n", launch.source, re.MULTILINE)
    macros = dict.fromkeys(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", launch.source, re.MULTILINE))
    body = f"namespace {launch.name}_code {{\n\n{launch.source.strip()}\n\n}}  // namespace\n"
    return "".join([*includes, body, *(f"#undef {macro}\n" for macro in macros)])


def _offsets(program: Program, role: Role) -> tuple[dict[str, int], int]:
    """Where each buffer of a role starts in the memory that they share, and that memory's size."""
    offsets, size = {}, 0
    for buffer in program.with_role(role):
        offsets[buffer.name] = size
        size += round_up(buffer.nbytes, _PART_ALIGNMENT)
    return offsets, size


def _parameters(step: str, program: Program) -> dict[str, str]:
    """The same for every config of a workload, so that tuning again breaks no caller."""
    if step == "prepare":
        return {each.name: "const void*" for each in program.with_role("constant")} | {"packed": "void*"}
    read = {each.name: "const void*" for each in program.with_role("input", "constant")}
    written = {each.name: "void*" for each in program.with_role("output")}
    return read | written | {"packed": "const void*", "scratch": "void*"}


def _signature(name: str, step: str, program: Program) -> str:
    declared = "".join(f"{type} {parameter}, " for parameter, type in _parameters(step, program).items())
    return f"cudaError_t {name}_{step}({declared}cudaStream_t stream)"


def _buffers(launch: Launch) -> list[str]:
    return list(dict.fromkeys(each if isinstance(each, str) else each.buffer for each in launch.arguments))


def _entry_point(name: str, step: str, program: Program) -> str:
    launches: tuple[Launch, ...] = getattr(program, step)
    places = {
        buffer: (role, f"(const char*){role} + {offset}")
        for role in _POOLS
        for buffer, offset in _offsets(program, role)[0].items()
    }
    needed = {places.get(buffer, (buffer,))[0] for launch in launches for buffer in _buffers(launch)}
    checks = [f"!is_usable({parameter})" for parameter in _parameters(step, program) if parameter in needed]
    lines = [f"if ({' || '.join(checks)}) return cudaErrorInvalidValue;"] if checks else []
    for launch in launches:
        addresses = "".join(f"{places[each][1] if each in places else each}, " for each in _buffers(launch))
        lines.append(f"AUTOTUNE_TRY({launch.name}_launch({addresses}stream));")
    return _function(_signature(name, step, program), [*lines, "return cudaSuccess;"])


def _launcher(launch: Launch) -> str:
    lines = [f"const void* const kernel = (const void*){launch.name}_code::{launch.name};"]
    if launch.shared_bytes:  # at every call, since each device keeps its own setting
        attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        lines.append(f"AUTOTUNE_TRY(cudaFuncSetAttribute(kernel, {attribute}, {launch.shared_bytes}));")
    arguments = []
    for position, argument in enumerate(launch.arguments):
        if isinstance(argument, TensorMap):
            lines += _encoding(f"map{position}", argument)
        arguments.append(f"&map{position}" if isinstance(argument, TensorMap) else f"&{argument}")
    lines += [
        f"void* arguments[] = {_braced(arguments)};",
        f"return launch(kernel, arguments, dim3{_braced(launch.grid)}, dim3{_braced(launch.block)},"
        f" /*shared_bytes=*/{launch.shared_bytes},",
        f"              /*cluster=*/{launch.cluster}, /*is_dependent=*/{str(launch.dependent).lower()}, stream);",
    ]
    declared = "".join(f"const void* {buffer}, " for buffer in _buffers(launch))
    return _function(f"static cudaError_t {launch.name}_launch({declared}cudaStream_t stream)", lines)


def _encoding(variable: str, recipe: TensorMap) -> Iterator[str]:
    rank, window = len(recipe.shape), recipe.window
    encoder = "cuTensorMapEncodeIm2col" if window else "cuTensorMapEncodeTiled"
    swizzle = f"{recipe.swizzle_bytes}B" if recipe.swizzle_bytes > 16 else "NONE"
    yield f"CUtensorMap {variable};"
    yield "{"
    yield f'  static const auto encode = (decltype(&{encoder}))driver_function("{encoder}");'
    yield "  if (!encode) return cudaErrorNotSupported;"
    strides = _braced(recipe.byte_strides or (0,))  # C has no empty array
    yield f"  const cuuint64_t shape[] = {_braced(recipe.shape)}, byte_strides[] = {strides};"
    if window:
        yield f"  const int lower[] = {_braced(window.lower)}, upper[] = {_braced(window.upper)};"
        yield f"  const cuuint32_t steps[] = {_braced((1, *window.stride, 1))};"
        walk = "lower, upper, /*channels=*/{}, /*pixels=*/{}".format(*recipe.box)
    else:
        yield f"  const cuuint32_t box[] = {_braced(recipe.box)}, steps[] = {_braced([1] * rank)};"
        walk = "box"
    data_type = f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[recipe.dtype]}"
    yield f"  if (encode(&{variable}, {data_type}, {rank}, (void*){recipe.buffer}, shape, byte_strides,"
    yield f"             {walk}, steps,"
    yield f"             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_{swizzle},"
    yield "             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))"
    yield "    return cudaErrorInvalidValue;"
    yield "}"


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _function(signature: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"  {line}" for line in lines), "}\n"])
