"""A program as CUDA C++ behind a C interface. It launches as `runtime/cuda_kernel.py` does."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autotune.jobs.export.formulas import MINIMUM_IN_C, in_c, in_python, variable
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import DTYPES
from autotune.spec.integers import round_up
from autotune.spec.program import ALIGNMENT, Buffer, Launch, Program, Role, TensorMap
from autotune.spec.sizes import Sizes, factor_of, highest, lowest, variables, varies

PART_ALIGNMENT = 256  # of the buffers that share a pointer
_POOLS: tuple[Role, ...] = ("packed", "scratch")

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
_BITS_HELPER = """\
#include <string.h>

// A scalar that a network fixes, whatever its type.
struct Bits {
  unsigned long long bits;
  template <class T> operator T() const { T value; return memcpy(&value, &bits, sizeof value), value; }
};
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


class Entry(NamedTuple):
    """One of the two functions that a caller sees."""

    comment: str
    parameters: Mapping[str, str]  # each one's type
    sizes: Sizes
    copied_bytes: int = 0  # from the weights to the start of `packed`, before its launches


class Interface(NamedTuple):
    arrays: Sequence[str]  # a line about each
    ranges: Sizes
    entries: Mapping[str, Entry]  # for "prepare" and "run"
    places: Mapping[str, tuple[str, int]]  # of the buffers that lie behind another's pointer: that one, and the offset
    macros: Mapping[str, str]  # each after the name in capitals


def workload_interface(program: Program, task: Task, tensors: Mapping[str, Mapping[str, Any]]) -> Interface:
    """The same for every config of a workload, so that tuning again breaks no caller."""
    constants, packing_sizes = program.with_role("constant"), _variables(*program.prepare)
    packed_for = "".join(f", or {variable(key)} does" for key in packing_sizes)
    # A user's workload may pack what any size gives.
    is_packing_sized = task.digest or packing_sizes or variables(*(each.nbytes for each in constants))
    prepare = Entry(
        f"Fills `packed` from the constant arrays. Call it once, and again if they change{packed_for}.",
        {each.name: "const void*" for each in constants} | {"packed": "void*"},
        task.ranges if is_packing_sized else {},
    )
    return interface_of(program, tensors, task.ranges, prepare)


def interface_of(
    program: Program, tensors: Mapping[str, Mapping[str, Any]], ranges: Sizes, prepare: Entry
) -> Interface:
    """`run` takes the buffers that `tensors` describes."""
    given = [b for b in (*program.given, *program.with_role("output")) if b.name in tensors and not b.updates]
    scalars = {each.name: tensors[each.name]["dtype"] for each in given if each.role == "scalar"}
    types = {each.name: "void*" if each.role in ("updated", "output") else "const void*" for each in given}
    types |= {name: _in_c(dtype) for name, dtype in scalars.items()}
    comment = "Enqueues one call. Calls that may overlap can share `packed`, but each needs its own `scratch`."
    run = Entry(comment, types | {"packed": "const void*", "scratch": "void*"}, ranges)
    arrays = [f"  {b.name}: {b.role}, {_described(tensors[b.name])}" for b in given if b.name not in scalars]
    if scalars:
        arrays += ["These come by value, a type that C lacks as its bits:"]
        arrays += (f"  {name}: {dtype}" for name, dtype in scalars.items())
    pools = {role: offsets(program.with_role(role)) for role in _POOLS}
    places = {name: (str(role), at) for role, (own, _) in pools.items() for name, at in own.items()}
    macros = {f"{role.upper()}_BYTES": size_t(nbytes) for role, (_, nbytes) in pools.items()}
    return Interface(arrays, ranges, {"prepare": prepare, "run": run}, places, macros)


def _in_c(dtype: str) -> str:
    own = DTYPES[dtype]
    whole = f"{'int' if own.kind == 'int' else 'uint'}{own.bits}_t"
    return {"float32": "float", "float64": "double"}.get(dtype, whole)


def size_t(nbytes: int) -> str:
    return f"((size_t){nbytes}ULL)"


def comments(lines: Iterable[str]) -> str:
    # A line end, a backslash or a trigraph in a name would turn the rest of it into code.
    return "".join("// " + re.sub(r"[^ -~]|[\\?]", "_", line) + "\n" for line in lines)


def header(name: str, interface: Interface, device: DeviceInfo) -> str:
    about = [f"All pointers are to device memory, aligned to {ALIGNMENT} bytes. The arrays are C-ordered:"]
    about += interface.arrays
    if interface.ranges:
        about += ["Other sizes than these give cudaErrorInvalidValue:"]
        about += (f"  {variable(key)}: {_limits(size)}" for key, size in interface.ranges.items())
    return "\n".join(
        [
            f"// Build with: nvcc {' '.join(compile_options(device))} -c {name}.cu",
            "//",
            comments(about),
            "#pragma once",
            "#include <cuda_runtime_api.h>",
            "#include <stdint.h>",
            "",
            "// Neither `packed` nor `scratch` needs initial values. One of size zero may be NULL.",
            *(f"#define {name.upper()}_{macro} {value}" for macro, value in interface.macros.items()),
            "",
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "",
            *(f"// {each.comment}\n{_signature(name, step, each)};\n" for step, each in interface.entries.items()),
            "#ifdef __cplusplus\n}\n#endif\n",
        ]
    )


def _described(tensor: Mapping[str, Any]) -> str:
    shape = ", ".join(str(in_python(extent)) for extent in tensor["shape"])
    return f"{tensor['dtype']}[{shape}]" + (f", the model's {tensor['port']}" if "port" in tensor else "")


def _limits(size: int) -> str:
    return f"{lowest(size)} to {highest(size)}" + f", a multiple of {factor_of(size)}" * (factor_of(size) > 1)


def source(name: str, program: Program, interface: Interface) -> str:
    forms = dict.fromkeys(map(_form, program.launches))
    launchers = {form: f"{form.name}_launch{number}" for number, form in enumerate(forms)}
    has_maps = any(isinstance(argument, TensorMap) for launch in program.launches for argument in launch.arguments)
    parts = [
        "#pragma nv_diag_suppress 177  // a kernel may leave a variable unused\n",
        *map(_kernel, {launch.name: launch for launch in program.launches}.values()),
        "#ifndef __CUDACC_RTC__  // NVRTC takes the kernels alone\n",
        "#include <cuda.h>\n" * has_maps + f'#include "{name}.h"\n',
        _LAUNCH_HELPERS,
        *[_DRIVER_HELPER] * has_maps,
        *[_BITS_HELPER] * any(each.bits is not None for each in program.buffers),
        *[MINIMUM_IN_C] * bool(interface.ranges),
        *(_launcher(own, form) for form, own in launchers.items()),
        *(_entry_point(name, step, program, interface, launchers) for step in interface.entries),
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


def offsets(buffers: Iterable[Buffer], start: int = 0) -> tuple[dict[str, int], int]:
    """Where each starts in the memory that they share, and that memory's size, for any sizes."""
    places = {}
    for buffer in buffers:
        places[buffer.name] = start
        start += round_up(highest(buffer.nbytes), PART_ALIGNMENT)
    return places, start


def _variables(*launches: Launch) -> Sizes:
    return variables(*(extent for launch in launches for extent in launch.extents))


def _signature(name: str, step: str, entry: Entry) -> str:
    declared = "".join(f"{type} {parameter}, " for parameter, type in entry.parameters.items())
    declared += "".join(f"long long {variable(key)}, " for key in entry.sizes)
    return f"cudaError_t {name}_{step}({declared}cudaStream_t stream)"


def _buffers(launch: Launch) -> list[str]:
    return list(dict.fromkeys(launch.buffers))


def _form(launch: Launch) -> Launch:
    """Launches that differ only in their buffers share a launcher."""
    return launch.renamed({name: f"buffer{number}" for number, name in enumerate(_buffers(launch))})


def _entry_point(name: str, step: str, program: Program, interface: Interface, launchers: Mapping[Launch, str]) -> str:
    launches: tuple[Launch, ...] = getattr(program, step)
    entry, places = interface.entries[step], interface.places
    needed = {places.get(buffer, (buffer,))[0] for launch in launches for buffer in _buffers(launch)}
    needed -= {each.name for each in program.with_role("scalar")}
    checks = [f"!is_usable({parameter})" for parameter in entry.parameters if parameter in needed or entry.copied_bytes]
    lines = [f"if ({' || '.join(checks)}) return cudaErrorInvalidValue;"] if checks else []
    for key, size in entry.sizes.items():
        faults = [f"< {lowest(size)}", f"> {highest(size)}", *[f"% {factor_of(size)}"] * (factor_of(size) > 1)]
        lines.append(f"if ({' || '.join(f'{variable(key)} {each}' for each in faults)}) return cudaErrorInvalidValue;")
    if entry.copied_bytes:
        copied = f"packed, (const char*)weights + {PART_ALIGNMENT}, {entry.copied_bytes}"
        lines.append(f"AUTOTUNE_TRY(cudaMemcpyAsync({copied}, cudaMemcpyDeviceToDevice, stream));")
    spelled = {buffer: f"(const char*){pointer} + {offset}" for buffer, (pointer, offset) in places.items()}
    spelled |= {each.name: f"Bits{{{each.bits:#x}ULL}}" for each in program.buffers if each.bits is not None}
    for launch in launches:
        buffers = (spelled.get(buffer, buffer) for buffer in _buffers(launch))
        arguments = ", ".join([*buffers, *map(variable, _variables(launch)), "stream"])
        lines.append(f"AUTOTUNE_TRY({launchers[_form(launch)]}({arguments}));")
    return _function(_signature(name, step, entry), [*lines, "return cudaSuccess;"])


def _launcher(name: str, launch: Launch) -> str:
    lines = [f"const void* const kernel = (const void*){launch.name}_code::{launch.name};"]
    grid = _braced(launch.grid)
    if varies(launch.grid[0]):
        lines += [f"const unsigned blocks = {in_c(launch.grid[0], 'unsigned')};", "if (!blocks) return cudaSuccess;"]
        grid = _braced(["blocks", *launch.grid[1:]])
    if launch.shared_bytes:  # at every call, since each device keeps its own setting
        attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        lines.append(f"AUTOTUNE_TRY(cudaFuncSetAttribute(kernel, {attribute}, {launch.shared_bytes}));")
    arguments = []
    for position, argument in enumerate(launch.arguments):
        if isinstance(argument, TensorMap):
            lines += _encoding(f"map{position}", argument)
        arguments.append(f"&map{position}" if isinstance(argument, TensorMap) else f"&{argument}")
    if launch.scalars:
        lines.append(f"long long scalars[] = {_braced(map(in_c, launch.scalars))};")
        arguments += (f"&scalars[{position}]" for position in range(len(launch.scalars)))
    lines += [
        f"void* arguments[] = {_braced(arguments)};",
        f"return launch(kernel, arguments, dim3{grid}, dim3{_braced(launch.block)},"
        f" /*shared_bytes=*/{launch.shared_bytes},",
        f"              /*cluster=*/{launch.cluster}, /*is_dependent=*/{str(launch.dependent).lower()}, stream);",
    ]
    types = {launch.buffers[position]: _in_c(dtype) for position, dtype in launch.by_value.items()}
    declared = "".join(f"{types.get(buffer, 'const void*')} {buffer}, " for buffer in _buffers(launch))
    declared += "".join(f"long long {variable(key)}, " for key in _variables(launch))
    return _function(f"static cudaError_t {name}({declared}cudaStream_t stream)", lines)


def _encoding(name: str, recipe: TensorMap) -> Iterator[str]:
    rank, window = len(recipe.shape), recipe.window
    encoder, data_type, swizzle = recipe.in_cuda
    yield f"alignas(128) CUtensorMap {name};"  # cuda.h aligns it only for some compilers
    yield "{"
    yield f'  static const auto encode = (decltype(&{encoder}))driver_function("{encoder}");'
    yield "  if (!encode) return cudaErrorNotSupported;"
    strides = _array("cuuint64_t", recipe.byte_strides or (0,))  # C has no empty array
    yield f"  const cuuint64_t shape[] = {_array('cuuint64_t', recipe.shape)}, byte_strides[] = {strides};"
    if window:
        yield f"  const int lower[] = {_array('int', window.lower)}, upper[] = {_array('int', window.upper)};"
        yield f"  const cuuint32_t steps[] = {_braced((1, *window.stride, 1))};"
        walk = "lower, upper, /*channels=*/{}, /*pixels=*/{}".format(*recipe.box)
    else:
        yield f"  const cuuint32_t box[] = {_braced(recipe.box)}, steps[] = {_braced([1] * rank)};"
        walk = "box"
    start = f"(char*){recipe.buffer} + {in_c(recipe.start)}" if recipe.start else f"(void*){recipe.buffer}"
    yield f"  if (encode(&{name}, {data_type}, {rank}, {start}, shape, byte_strides,"
    yield f"             {walk}, steps,"
    yield f"             CU_TENSOR_MAP_INTERLEAVE_NONE, {swizzle},"
    yield "             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))"
    yield "    return cudaErrorInvalidValue;"
    yield "}"


def _array(type: str, sizes: Iterable[int]) -> str:
    return _braced(in_c(size, type) for size in sizes)


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _function(signature: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"  {line}" for line in lines), "}\n"])
