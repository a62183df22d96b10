"""One PTX instruction as a C++ statement that calls `machine/instructions.h`.

A rule takes the groups of its pattern, then the operands: C++ text, or a list for `{a, b}`, or an `Address`.
"""

import inspect
import re
from typing import NamedTuple

from cuda_emulator.errors import EmulationError, require

_RULES = []
_CTA = r"shared(?:::cta)?"
_TYPES = r"(f32|s32)\.(\w+)\.(\w+)"
# By the type of a: the sums' type, those that b may have, and the k of an instruction.
_PRODUCTS = {
    "tf32": ("f32", ("tf32",), 8),
    "f16": ("f32", ("f16",), 16),
    "bf16": ("f32", ("bf16",), 16),
    **dict.fromkeys(("e4m3", "e5m2"), ("f32", ("e4m3", "e5m2"), 32)),
    **dict.fromkeys(("s8", "u8"), ("s32", ("s8", "u8"), 32)),
}
_ONES = {"f16": "0x3c003c00u", "bf16": "0x3f803f80u"}
_SIGNS = "0x80008000u"


class Address(NamedTuple):
    at: str
    coordinates: list[str] | None = None


def statement(opcode, operands):
    for pattern, rule in _RULES:
        if match := pattern.fullmatch(opcode):
            try:
                inspect.signature(rule).bind(*match.groups(), *operands)
                return rule(*match.groups(), *operands)
            except (TypeError, AttributeError, ValueError):
                raise EmulationError(f"{opcode} does not take these operands") from None
    raise EmulationError(f"unknown instruction {opcode}")


def _rule(pattern):
    return lambda rule: _RULES.append((re.compile(pattern), rule))


def _registers(operand, count):
    registers = operand if isinstance(operand, list) else [operand]
    require(len(registers) == count, f"{len(registers)} registers stand where {count} belong")
    return registers


def _values(name, operand, count):
    return f"const ptx::u32 {name}[] = {{{', '.join(_registers(operand, count))}}};"


def _targets(operand, count):
    return f"ptx::u32* const ptx_d[] = {{{', '.join(f'&{each}' for each in _registers(operand, count))}}};"


def _converted(source, target, value, saturates=False):
    return f"ptx::encode(ptx::{target}, ptx::decode(ptx::{source}, {value}), {int(saturates)})"


def _product(sums, a, b, columns, k):
    own_sums, partners, own_k = _PRODUCTS.get(a, (None, (), 0))
    require((sums, int(k)) == (own_sums, own_k) and b in partners, f"there is no product k{k}.{sums}.{a}.{b}")
    names = [{"s8": "int8", "u8": "uint8"}.get(each, each) for each in (sums, a, b)]
    return f"{{{', '.join(f'ptx::{name}' for name in names)}, {columns}}}"


def _box(rank, address, is_im2col=False, taps=()):
    at, taps = _registers(address.coordinates, int(rank)), _registers(taps, int(rank) - 2) if is_im2col else ()
    return f"{{{address.at}, {rank}, {{{', '.join(at)}}}, {int(bool(is_im2col))}, {{{', '.join(taps)}}}}}"


def _float_function(name):
    return lambda d, a: f"{d} = ptx::flushed(ptx::encode(ptx::f32, {name}(ptx::decode(ptx::f32, ptx::flushed({a})))));"


# Launches run in turn, every write is seen at once, and registers are not counted.
for _pattern, _plain in {
    r"griddepcontrol\.(?:wait|launch_dependents)": lambda: "",
    r"fence\.proxy\.async(?:\.shared::cta)?|fence\.mbarrier_init\.release\.cluster": lambda: "",
    r"prefetch\.(?:tensormap|global\.L2)": lambda address: f"(void){address.at};",
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": lambda n: (
        f"static_assert({n} % 8 == 0 && {n} >= 24 && {n} <= 256);"
    ),
    r"setp\.(eq|ne)\.[bsu]32": lambda op, p, a, b: f"{p} = {a} {'==' if op == 'eq' else '!='} {b};",
    r"lop3\.b32": lambda d, a, b, c, table: f"{d} = ptx::lop3({a}, {b}, {c}, {table});",
    r"prmt\.b32": lambda d, a, b, c: f"{d} = ptx::prmt({a}, {b}, {c});",
    r"(max|min)\.NaN\.f32": lambda op, d, a, b: f"{d} = ptx::extremum({int(op == 'max')}, {a}, {b});",
    r"rcp\.approx\.ftz\.f32": _float_function("1 / "),
    r"div\.rn\.f32": lambda d, a, b: (
        f"{d} = ptx::encode(ptx::f32, ptx::decode(ptx::f32, {a}) / ptx::decode(ptx::f32, {b}));"
    ),
    r"ex2\.approx\.ftz\.f32": _float_function("__builtin_exp2"),
    r"fma\.rn\.(b?f16)x2": lambda t, d, a, b, c: f"{d} = ptx::fma_pairs(ptx::{t}, {a}, {b}, {c});",
    r"mul(?:\.rn)?\.(b?f16)x2": lambda t, d, a, b: f"{d} = ptx::fma_pairs(ptx::{t}, {a}, {b}, {_SIGNS});",
    r"add(?:\.rn)?\.(b?f16)x2": lambda t, d, a, b: f"{d} = ptx::fma_pairs(ptx::{t}, {a}, {_ONES[t]}, {b});",
    r"sub(?:\.rn)?\.(b?f16)x2": lambda t, d, a, b: f"{d} = ptx::fma_pairs(ptx::{t}, {a}, {_ONES[t]}, {b} ^ {_SIGNS});",
    r"cvt\.f32\.(b?f16)": lambda t, d, a: f"{d} = {_converted(t, 'f32', a)};",
    r"cvt\.rn\.(b?f16)\.f32": lambda t, d, a: f"{d} = {_converted('f32', t, a)};",
    r"cvt\.rna\.tf32\.f32": lambda d, a: f"{d} = ptx::nearest_tf32_away({a});",
    r"bar\.(sync|arrive)": lambda op, name, count: f"ptx::named_barrier({name}, {count}, {int(op == 'sync')});",
    r"barrier\.cluster\.arrive(?:\.relaxed|\.release)?": lambda: "ptx::cluster_arrive();",
    r"barrier\.cluster\.wait(?:\.acquire)?": lambda: "ptx::cluster_wait();",
    r"mapa\.shared::cluster\.u32": lambda d, a, rank: f"{d} = ptx::map_to_block({a}, {rank});",
    rf"mbarrier\.init\.{_CTA}\.b64": lambda barrier, count: f"ptx::mbarrier_init({barrier.at}, {count});",
    rf"mbarrier\.try_wait\.parity\.{_CTA}\.b64": lambda p, bar, odd: f"{p} = ptx::mbarrier_wait({bar.at}, {odd});",
    r"cp\.async\.commit_group": lambda: "ptx::commit_copies();",
    r"cp\.async\.wait_group": lambda but: f"ptx::await_copies({int(but)});",
    r"cp\.async\.bulk\.commit_group": lambda: "ptx::commit_stores();",
    r"cp\.async\.bulk\.wait_group(?:\.read)?": lambda but: f"ptx::await_stores({int(but)});",
    r"wgmma\.fence\.sync\.aligned": lambda: "ptx::wgmma_fence();",
    r"wgmma\.commit_group\.sync\.aligned": lambda: "ptx::wgmma_commit();",
    r"wgmma\.wait_group\.sync\.aligned": lambda but: f"ptx::wgmma_await({int(but)});",
}.items():
    _rule(_pattern)(_plain)


@_rule(r"mov\.b32")
def _move(d, a):
    if isinstance(d, list):
        low, high = d
        return f"{low} = {a}; {high} = {a} >> 16;"
    if isinstance(a, list):
        low, high = a
        return f"{d} = {low} | (ptx::u32){high} << 16;"
    return f"{d} = {a};"


@_rule(r"cvt\.rn\.(?:(b?f16)|satfinite\.(e4m3|e5m2))x2\.f32")
def _narrow_pair(wide, narrow, d, high, low):
    high, low = (_converted("f32", wide or narrow, each, saturates=not wide) for each in (high, low))
    return f"{d} = {high} << {16 if wide else 8} | {low};"


def _saturated(a, kind):
    low, high = {"s8": (-128, 127), "u8": (0, 255), "s32": (-(2**31), 2**31 - 1)}[kind]
    return f"({a} != {a} ? 0 : {a} < {low} ? {low} : {a} > {high} ? {high} : (int){a})"


@_rule(r"cvt\.rzi\.([su]8|s32)\.f32")
def _to_whole(kind, d, a):
    return f"{d} = {_saturated(f'ptx::decode(ptx::f32, {a})', kind)};"


@_rule(r"cvt\.pack\.sat\.([su]8)\.s32\.b32")
def _pack_bytes(kind, d, high, low, rest):
    high, low = (f"({_saturated(f'(int){each}', kind)} & 0xff)" for each in (high, low))
    return f"{d} = {rest} << 16 | {high} << 8 | {low};"


@_rule(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_pair(kind, d, a):
    return f"{d} = {_converted(kind, 'f16', f'{a} >> 8')} << 16 | {_converted(kind, 'f16', a)};"


@_rule(r"ld(?:\.volatile)?\.shared(?:::cta|(::cluster))?(?:\.v([24]))?\.[fbsu]32")
def _load_shared(cluster, count, d, address):
    count = int(count or 1)
    return f"{_targets(d, count)} ptx::load_shared({address.at}, {int(bool(cluster))}, {count}, ptx_d);"


@_rule(rf"st(?:\.volatile)?\.{_CTA}(?:\.v([24]))?\.[fbsu]32")
def _store_shared(count, address, a):
    count = int(count or 1)
    return f"{_values('ptx_a', a, count)} ptx::store_shared({address.at}, {count}, ptx_a);"


@_rule(r"mbarrier\.arrive(\.expect_tx)?\.shared(?:::cta|(::cluster))?\.b64")
def _arrive(expects, cluster, state, barrier, nbytes=None):
    require(state == "_" and bool(expects) == bool(nbytes), "an mbarrier's state, or a count of arrivals")
    return f"ptx::mbarrier_arrive({barrier.at}, {int(bool(cluster))}, {nbytes or 0});"


@_rule(rf"cp\.async\.(ca|cg)\.{_CTA}\.global")
def _copy(level, to, source, nbytes, read_bytes=None):
    require(int(nbytes) in ((16,) if level == "cg" else (4, 8, 16)), f"cp.async.{level} of {nbytes} bytes")
    return f"ptx::copy_async({to.at}, {source.at}, {nbytes}, {read_bytes or nbytes});"


@_rule(r"cp\.async\.bulk\.prefetch\.tensor\.([1-5])d\.L2\.global(\.im2col)?")
def _tma_prefetch(rank, im2col, box, taps=None):
    return f"ptx::tma_prefetch({_box(rank, box, im2col, taps)});"


@_rule(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::cluster\.global(\.im2col)?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?"
)
def _tma_load(rank, im2col, multicast, tile, box, barrier, *rest):
    require(len(rest) == bool(im2col) + bool(multicast), "a TMA load's operands do not match its modes")
    box = _box(rank, box, im2col, rest[0] if im2col else ())
    return f"ptx::tma_load({box}, {tile.at}, {barrier.at}, {rest[-1] if multicast else -1});"


@_rule(r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta\.bulk_group")
def _tma_store(rank, box, tile):
    return f"ptx::tma_store({_box(rank, box)}, {tile.at});"


@_rule(rf"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.{_CTA}\.b16")
def _load_matrices(count, transposes, d, row):
    return f"{_targets(d, int(count))} ptx::load_matrices({count}, {int(bool(transposes))}, ptx_d, {row.at});"


@_rule(rf"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.{_TYPES}\.\2")
def _mma(k, sums, a_type, b_type, d, a, b, c):
    operands = f"{_targets(d, 4)} {_values('ptx_a', a, 4)} {_values('ptx_b', b, 2)} {_values('ptx_c', c, 4)}"
    return f"{operands} ptx::mma({_product(sums, a_type, b_type, 8, k)}, ptx_d, ptx_a, ptx_b, ptx_c);"


@_rule(rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.{_TYPES}")
def _wgmma(n, k, sums, a_type, b_type, d, a, b, adds, *immediates):
    """Floats have a scale for each operand, and those of 16 bits a transposition for each in shared memory."""
    n, in_registers, product = int(n), isinstance(a, list), _product(sums, a_type, b_type, n, k)
    require(8 <= n <= 256 and n % (16 if sums == "s32" and n > 32 else 8) == 0, f"there is no {sums} wgmma of n{n}")
    count = 0 if sums == "s32" else 2 if k != "16" else 4 - in_registers
    require(len(immediates) == count, f"this wgmma takes {count} operands after scale-d")
    scales, turns = [*map(int, immediates[:2])] or [1, 1], [0, 0, *map(int, immediates[2:])][-2:]
    require(set(scales) <= {1, -1} and set(turns) <= {0, 1}, f"a wgmma's scales and transpositions: {immediates}")
    left = (
        f"0, {scales[0]}, 0, 1, {{{', '.join(_registers(a, 4))}}}" if in_registers else f"{a}, {scales[0]}, {turns[0]}"
    )
    return f"{_targets(d, n // 2)} ptx::wgmma({product}, ptx_d, {{{left}}}, {{{b}, {scales[1]}, {turns[1]}}}, {adds});"
