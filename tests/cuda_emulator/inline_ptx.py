"""Replaces each `asm` statement of a source by C++, on the same lines."""

import itertools
import re

from cuda_emulator.errors import EmulationError, require
from cuda_emulator.instructions import Address, statement

_ASM = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_STRING = r'"(?:[^"\\]|\\.)*"'
_WIDTHS = {"h": "ptx::u16", "r": "ptx::u32", "f": "ptx::u32", "l": "ptx::u64"}
_DECLARED = {"pred": "bool", "b16": "ptx::u16", "b32": "ptx::u32", "f32": "ptx::u32", "b64": "ptx::u64"}
_PIECE = re.compile(r"\s*(?:([{}])|(\w+):(?!:)|([^;]+);)")


def without_asm(source):
    parts, at = [], 0
    for number in itertools.count():
        if not (found := _ASM.search(source, at)):
            return "".join([*parts, source[at:]])
        sections, end = _split(source, ":", found.end())
        end = source.index(";", end) + 1
        parts += [
            source[at : found.start()],
            _block(number, *sections[:3]),
            "\n" * source.count("\n", found.end(), end),
        ]
        at = end


def _split(text, separator, start=0):
    """At the separators outside brackets and strings, up to the end or a bracket that closes. Also where that is."""
    parts, depth, end = [], 0, len(text)
    for token in re.compile(rf"{_STRING}|[][(){{}}{separator}]").finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            end = token.start()
            break
        if token[0] == separator and not depth:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:end].strip()], end


def _items(text):
    return _split(text, ",")[0] if text.strip() else []


def _block(number, strings, outputs="", inputs=""):
    text = re.sub(r"\\[nt]", " ", "".join(each[1:-1] for each in re.findall(_STRING, strings))).strip()
    operands = [_bound(f"ptx_{at}", each) for at, each in enumerate(_items(outputs) + _items(inputs))]
    body, at = [], 0
    while at < len(text):
        require(piece := _PIECE.match(text, at), f"cannot read the PTX {text[at:]!r}")
        brace, label, instruction = piece.groups()
        body.append(brace or (f"{label}_{number}:;" if label else _instruction(number, instruction)))
        at = piece.end()
    return f"{{ {' '.join(operands + body)} }}"


def _bound(name, operand):
    """An output is the variable itself, since a wgmma writes it after its statement."""
    found = re.fullmatch(r'"([=+]?)([hrfl])"\s*(\(.*\))', " ".join(operand.split()))
    require(found, f"cannot read the operand {operand}")
    writes, letter, value = found.groups()
    word = _WIDTHS[letter]
    is_float = f"__is_same(decltype(+{value}), float)"
    check = f"static_assert(sizeof{value} == sizeof({word}) && {is_float} == {int(letter == 'f')});"
    if writes:
        return f"{check} {word}& {name} = ({word}&){value};"
    return f"{check} const {word} {name} = {f'ptx::bits_as<{word}>' if letter == 'f' else f'({word})'}{value};"


def _instruction(number, text):
    negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\w+)\s+)?(\S+)\s*(.*)", text.strip()).groups()
    if opcode == ".reg":
        kind, names = rest.removeprefix(".").split(None, 1)
        require(kind in _DECLARED, f"unknown register type {kind}")
        return f"{_DECLARED[kind]} {', '.join(map(_operand, _items(names)))};"
    code = f"goto {rest}_{number};" if opcode == "bra" else statement(opcode, [*map(_operand, _items(rest))])
    return f"{f'if ({negated}{_operand(guard)}) ' if guard else ''}{{ {code} }}"


def _operand(text):
    if text.startswith("{"):
        return [*map(_operand, _items(text[1:-1]))]
    if text.startswith("["):
        at, *coordinates = _items(text[1:-1])
        return Address(" + ".join(_operand(each.strip()) for each in at.split("+")), *map(_operand, coordinates))
    if re.fullmatch(r"_|-?(0x[\da-fA-F]+|\d+)U?", text):
        return text
    if re.fullmatch(r"%\d+|[A-Za-z]\w*", text):
        return f"ptx_{text[1:]}" if text[0] == "%" else f"ptx_own_{text}"
    raise EmulationError(f"cannot read the operand {text}")
