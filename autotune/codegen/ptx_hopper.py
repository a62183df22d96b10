"""Leaf intrinsics for sm_90a: barriers in memory, clusters, the tensor memory accelerator and wgmma."""

from functools import cache

from autotune.codegen.ir import Intrinsic
from autotune.codegen.ptx import MATRIX_TYPES, asm, function, shared

_BARRIER = shared("barrier")
_MAP = '"l"(map)'

WARP_UNIFORM = function("warp_uniform", "int value", "return __shfl_sync(~0u, value, 0);", returns="int")
SYNC_GROUP = function("sync_group", "int name, int threads", asm("bar.sync %0, %1;", '"r"(name), "r"(threads)'))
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
LOAD_FROM_BLOCK = function(
    "load_from_block",
    "T* to, const void* from, int rank",
    asm(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }",
        f'{shared("from")}, "r"(rank)',
        ", ".join(f'"=f"(to->s{i})' for i in range(4)),
    ),
    generic=True,
)
AWAIT_VALUE = function(
    "await_value",
    "void* unused, float value",
    asm("st.volatile.shared.f32 [%0], %1;", f'{shared("unused")}, "f"(value)'),
)
PREFETCH_MAP = function("prefetch_map", "const void* map", asm("prefetch.tensormap [%0];", _MAP))
COMMIT_STORES = function("commit_stores", "", asm("cp.async.bulk.commit_group;"))
AWAIT_STORES_READ = function("await_stores_read", "", asm("cp.async.bulk.wait_group.read 0;"))
WGMMA_FENCE = function("wgmma_fence", "", asm("wgmma.fence.sync.aligned;"))
WGMMA_COMMIT = function("wgmma_commit", "", asm("wgmma.commit_group.sync.aligned;"))
WGMMA_AWAIT_PREVIOUS = function("wgmma_await_previous", "", asm("wgmma.wait_group.sync.aligned 1;"))
WGMMA_AWAIT_ALL = function(
    "wgmma_await_all",
    "float* sums, int count",
    asm("wgmma.wait_group.sync.aligned 0;"),
    "#pragma unroll",
    "for (int i = 0; i < count; ++i) " + asm("", outputs='"+f"(sums[i])') + "  // no read may move above the wait",
)


@cache
def tma(action: str, rank: int, is_im2col: bool) -> Intrinsic:
    """`action` is load, multicast (to a cluster of two), prefetch or store.

    The arguments are the map, the coordinates, any im2col offsets, then any tile and barrier.
    """
    names = [f"c{i}" for i in range(rank)] + ["tap_x", "tap_y"] * is_im2col
    inputs = [_MAP, *(f'"r"({name})' for name in names[:rank]), *(f'"h"((short){name})' for name in names[rank:])]
    parameters = ["const void* map", *(f"int {name}" for name in names)]
    box = f"[%0, {{{', '.join(f'%{i + 1}' for i in range(rank))}}}]"
    mode, taps = (".im2col", f", {{%{rank + 1}, %{rank + 2}}}") if is_im2col else ("", "")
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


@cache
def wgmma(dtype: str, columns: int, swizzle_bytes: int, a_step: int) -> Intrinsic:
    """64 x `columns` sums over 32 bytes of depth, from depth-major swizzled tiles, `skip` bytes into each.

    Each eight rows of a start `a_step` rows after the last eight.
    """
    kind, count = MATRIX_TYPES[dtype], columns // 2
    depth, transposes = (8, "") if dtype == "float32" else (16, ", 0, 0")
    # A descriptor's high word: the bytes between groups of eight rows, and the swizzle mode.
    a_high, b_high = (step * swizzle_bytes >> 4 | {128: 1, 64: 2, 32: 3}[swizzle_bytes] << 30 for step in (a_step, 8))
    describe = "unsigned long long {0}_at = {1:#x}ull << 32 | (((unsigned)__cvta_generic_to_shared({0}) >> 4 & 0x3fff)"
    describe += " + skip / 16 + 0x10000);"
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind}"
    text += f" {{{', '.join(f'%{i}' for i in range(count))}}}, %{count}, %{count + 1}, 1, 1, 1{transposes};"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return function(
        f"wgmma_64x{columns}",
        "float* sums, const void* a, const void* b, int skip",
        describe.format("a", a_high),
        describe.format("b", b_high),
        f'asm volatile("{text}"\n      : {outputs}\n      : "l"(a_at), "l"(b_at));',
    )
