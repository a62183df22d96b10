"""Leaf intrinsics for sm_90a: barriers in memory, clusters, the tensor memory accelerator and wgmma."""

from functools import cache

from autotune.codegen.ir import Intrinsic
from autotune.codegen.targets.ptx import SUMS, asm, function, matrix_types, shared

_BARRIER = shared("barrier")
_MAP = '"l"(map)'

WARP_UNIFORM = function("warp_uniform", "int value", "return __shfl_sync(~0u, value, 0);", returns="int")
SYNC_GROUP = function("sync_group", "int name, int threads", asm("bar.sync %0, %1;", '"r"(name), "r"(threads)'))
ARRIVE_AT_GROUP = function(
    "arrive_at_group", "int name, int threads", asm("bar.arrive %0, %1;", '"r"(name), "r"(threads)')
)
CLUSTER_ARRIVE = function("cluster_arrive", "", asm("barrier.cluster.arrive;"))
CLUSTER_ARRIVE_RELAXED = function("cluster_arrive_relaxed", "", asm("barrier.cluster.arrive.relaxed;"))
CLUSTER_WAIT = function("cluster_wait", "", asm("barrier.cluster.wait;"))
PUBLISH_TO_TMA = function("publish_to_tma", "", asm("fence.proxy.async.shared::cta;"))
PUBLISH_BARRIERS = function(
    "publish_barriers", "", asm("fence.mbarrier_init.release.cluster;"), asm("fence.proxy.async.shared::cta;")
)
INIT_BARRIER = function(
    "init_barrier",
    "void* barrier, int arrivals",
    asm("mbarrier.init.shared::cta.b64 [%0], %1;", f'{_BARRIER}, "r"(arrivals)'),
)
AWAIT_BARRIER = function(
    "await_barrier",
    "void* barrier, int parity",
    asm(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }",
        f'{_BARRIER}, "r"(parity)',
    ),
)
EXPECT_BYTES = function(
    "expect_bytes",
    "void* barrier, int count",
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", f'{_BARRIER}, "r"(count)'),
)
ARRIVE = function("arrive", "void* barrier", asm("mbarrier.arrive.shared::cta.b64 _, [%0];", _BARRIER))
ARRIVE_AT_BLOCK = function(
    "arrive_at_block",
    "void* barrier, int rank",
    asm(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }",
        f'{_BARRIER}, "r"(rank)',
    ),
)
AWAIT_VALUE = function(
    "await_value",
    "void* unused, float value",
    asm("st.volatile.shared.f32 [%0], %1;", f'{shared("unused")}, "f"(value)'),
)
PREFETCH_MAP = function("prefetch_map", "const void* map", asm("prefetch.tensormap [%0];", _MAP))
PREFETCH_LINE = function("prefetch_line", "const void* at", asm("prefetch.global.L2 [%0];", '"l"(at)'))
COMMIT_STORES = function("commit_stores", "", asm("cp.async.bulk.commit_group;"))
AWAIT_STORES_READ = function("await_stores_read", "", asm("cp.async.bulk.wait_group.read 0;"))
WGMMA_FENCE = function("wgmma_fence", "", asm("wgmma.fence.sync.aligned;"))
WGMMA_COMMIT = function("wgmma_commit", "", asm("wgmma.commit_group.sync.aligned;"))
WGMMA_AWAIT_PREVIOUS = function("wgmma_await_previous", "", asm("wgmma.wait_group.sync.aligned 1;"))


@cache
def pin(dtype: str, awaits_all: bool) -> Intrinsic:
    """Of accumulators of that type."""
    _, scalar, constraint = SUMS[dtype]
    each = asm("", outputs=f'"+{constraint}"(acc[i])')
    return function(
        "wgmma_await_all" if awaits_all else "pin",
        f"{scalar}* acc, int count",
        *[asm("wgmma.wait_group.sync.aligned 0;")] * awaits_all,
        "#pragma unroll",
        f"for (int i = 0; i < count; ++i) {each}  // no read may move above the wait",
    )


@cache
def load_from_block(dtype: str) -> Intrinsic:
    kind, _, constraint = SUMS[dtype]
    load = f"ld.shared::cluster.v4.{kind} {_registers(0, 4)}, [at];"
    outputs = ", ".join(f'"={constraint}"(to->s{i})' for i in range(4))
    body = asm(
        f"{{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; {load} }}", f'{shared("from")}, "r"(rank)', outputs
    )
    return function("load_from_block", "T* to, const void* from, int rank", body, generic=True)


@cache
def set_registers(change: str, count: int) -> Intrinsic:
    """For each thread of a group. `change` is "dec", or "inc", which waits until others have given up as many."""
    return function(f"set_registers_{count}", "", asm(f"setmaxnreg.{change}.sync.aligned.u32 {count};"))


@cache
def tma(action: str, rank: int, is_im2col: bool) -> Intrinsic:
    """`action` is load, multicast (to a cluster of two), prefetch or store.

    The arguments are the map, the coordinates, any im2col offsets, then any tile and barrier.
    """
    names = [f"c{i}" for i in range(rank)] + ["tap_x", "tap_y"] * is_im2col
    inputs = [_MAP, *(f'"r"({name})' for name in names[:rank]), *(f'"h"((short){name})' for name in names[rank:])]
    parameters = ["const void* map", *(f"int {name}" for name in names)]
    box = f"[%0, {_registers(1, rank)}]"
    mode, taps = (".im2col", f", {_registers(rank + 1, 2)}") if is_im2col else ("", "")
    tile, barrier, mask = (f"%{len(inputs) + i}" for i in range(3))
    if action == "prefetch":
        text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global{mode} {box}{taps}"
    elif action == "store":
        text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {box}, [{tile}]"
        parameters.append("const void* tile")
        inputs.append(shared("tile"))
    else:
        text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
        operands = f" [{tile}], {box}, [{barrier}]{taps}"
        parameters += ["void* tile", "void* barrier"]
        inputs += [shared("tile"), _BARRIER]
        if action == "multicast":
            text, operands = f"{text}.multicast::cluster", f"{operands}, {mask}"
            inputs.append('"h"((short)3)')
        text += operands
    name = f"tma_{action}_{'im2col' if is_im2col else f'{rank}d'}"
    return function(name, ", ".join(parameters), asm(f"{text};", ", ".join(inputs)))


def _descriptor(name: str, swizzle_bytes: int, step: int, box_bytes: int) -> str:
    """The high word has the bytes between groups of eight lines, and the swizzle mode; the low, those between boxes."""
    high = step * swizzle_bytes >> 4 | {128: 1, 64: 2, 32: 3}[swizzle_bytes] << 30
    low = f"((unsigned)__cvta_generic_to_shared({name}) >> 4 & 0x3fff) + skip / 16 + {max(1, box_bytes >> 4) << 16:#x}"
    return f"unsigned long long {name}_at = {high:#x}ull << 32 | ({low});"


@cache
def wgmma(dtype: str, columns: int, swizzle_bytes: int, a_step: int, b_box_bytes: int, may_clear: bool) -> Intrinsic:
    """64 x `columns` accumulators over 32 bytes of k, from swizzled tiles, `skip` bytes into each.

    Each eight rows of a start `a_step` rows after the last eight; with no step, a is in registers. With `b_box_bytes`
    between its boxes, b has its columns innermost, not k. With `may_clear`, a last argument says whether it adds.
    """
    (sums, types), count = matrix_types(dtype), columns // 2
    body, parameters = [_descriptor("b", swizzle_bytes, 8, b_box_bytes)], "const void* b, int skip"
    if a_step:
        body.insert(0, _descriptor("a", swizzle_bytes, a_step, 0))
    inputs = ['"l"(a_at)'] if a_step else [f'"r"(a.s{i})' for i in range(4)]
    a, b_at = f"%{count}" if a_step else _registers(count, 4), count + len(inputs)
    transposes = f"{', 0' * bool(a_step)}, {int(b_box_bytes > 0)}" if types.startswith("k16") else ""
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}{types} {_registers(0, count)}, {a}, %{b_at},"
    text += f" {'adds' if may_clear else 1}{', 1, 1' * (sums.kind == 'f32')}{transposes};"
    inputs.append('"l"(b_at)')
    if may_clear:
        text, parameters = f"{{ .reg .pred adds; setp.ne.b32 adds, %{b_at + 1}, 0; {text} }}", f"{parameters}, int adds"
        inputs.append('"r"(adds)')
    outputs = ", ".join(f'"+{sums.constraint}"(acc[{i}])' for i in range(count))
    return function(
        f"wgmma_64x{columns}{'_from_registers' * (not a_step)}{'_transposed' * bool(b_box_bytes)}{'_anew' * may_clear}",
        f"{sums.scalar}* acc, {'const void*' if a_step else 'u32x4'} a, {parameters}",
        *body,
        f'asm volatile("{text}"\n      : {outputs}\n      : {", ".join(inputs)});',
    )


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{first + i}' for i in range(count))}}}"
