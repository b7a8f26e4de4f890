"""A formula as the C++ struct that `device/formula.cuh` evaluates."""

from collections.abc import Iterator
from textwrap import indent
from typing import assert_never

import numpy as np

from mpkc.codegen.bindings import Bindings, float_literal
from mpkc.ir import formula as f

_SCALARS = {"token": "c.token()", "position": "c.position()", "length": "c.length()"}


def emit_formula(name: str, formula: f.Formula, bindings: Bindings, operand: f.Formula | None) -> str:
    """`operand` is the formula whose totals this one may use."""
    body = "\n".join(_Emitter(formula, bindings, operand).members())
    return f"struct {name} {{\n{indent(body, '  ')}\n}};"


class _Emitter:
    def __init__(self, formula: f.Formula, bindings: Bindings, operand: f.Formula | None) -> None:
        self._formula, self._bindings, self._operand = formula, bindings, operand
        self._reads = {n: read for n, read in enumerate(formula.instructions) if isinstance(read, f.Read)}
        self._known = formula.first_passes
        self._width = next(width for width in (4, 2, 1) if self._allows(width))

    def members(self) -> Iterator[str]:
        formula, result_pass = self._formula, self._known[self._formula.result]
        passes = formula.passes
        yield f"static constexpr u32 kVectors = {formula.vectors}, kSize = {formula.size}, kWidth = {self._width};"
        yield f"static constexpr u32 kPasses = {passes}, kResultPass = {result_pass}, kTotals = {len(formula.totals)};"
        pass_of = "".join(f"total == {t} ? {self._known[n] - 1} : " for t, n in enumerate(formula.totals))
        is_max = "".join(f"total == {t} || " for t, n in enumerate(formula.totals) if self._function(n) == "max")
        yield f"static MPKC_INLINE u32 pass_of(u32 total) {{ return {pass_of}0; }}"
        yield f"static MPKC_INLINE bool is_max(u32 total) {{ return {is_max}false; }}"

        widths = {n: 1 if self._is_uniform(read, self._width) else self._width for n, read in self._reads.items()}
        yield f"struct Loads {{ {''.join(f'Words<{width}> v{n}; ' for n, width in widths.items())}}};"
        buffers = {n: self._bindings.buffer(r.ref) for n, r in self._reads.items() if isinstance(r, f.ReadBuffer)}
        for function, wanted in (("prefetch", self._reads.keys() - buffers), ("fetch", buffers.keys())):
            yield f"static MPKC_INLINE void {function}(Loads& in, const Context& c, u32 g, u32 i) {{"
            yield from (f"  {self._load(n)};" for n in sorted(wanted))
            yield "}"
        yield "static MPKC_INLINE bool arrived(const Loads& in, const Context& c) {"
        yield f"  return {' & '.join(f'{buffer}::arrived(in.v{n}, c)' for n, buffer in buffers.items()) or 'true'};"
        yield "}"

        yield "static MPKC_INLINE float compute(u32 pass, const Loads& in, const Context& c, u32 g, u32 i, u32 e,"
        yield "                                 float* totals, const float* accumulators) {"
        for n, instruction in enumerate(formula.instructions):
            # `pass` is a constant after unrolling, so each pass keeps only the lines that it needs.
            yield f"  const float v{n} = {self._expression(n, instruction)};"
        for t, n in enumerate(formula.totals):
            update = f"fn::{self._function(n)}(totals[{t}], v{formula.instructions[n].operands[0]})"
            yield f"  if (pass == {self._known[n] - 1}) totals[{t}] = {update};"
        yield f"  return v{formula.result};"
        yield "}"

    def _function(self, total: int) -> str:
        instruction = self._formula.instructions[total]
        assert isinstance(instruction, f.Total)
        return instruction.function

    def _allows(self, width: int) -> bool:
        """Whether every read gives a thread one aligned run, or one element, and a warp has enough to do."""
        if self._formula.size % width or self._formula.size < 32 * width > 32:
            return False
        return all(self._is_uniform(read, width) or self._is_run(read, width) for read in self._reads.values())

    def _groups(self, read: f.Read, width: int) -> np.ndarray:
        formula = self._formula
        elements = read.index.evaluate(formula.variables(0, formula.vectors))
        return np.broadcast_to(elements, (formula.vectors, formula.size)).reshape(-1, width)

    def _is_uniform(self, read: f.Read, width: int) -> bool:
        groups = self._groups(read, width)
        return bool((groups == groups[:, :1]).all())

    def _is_run(self, read: f.Read, width: int) -> bool:
        if isinstance(read, f.ReadBuffer) and read.iteration_stride % width:
            return False
        groups = self._groups(read, width)
        return bool((groups == groups[:, :1] // width * width + np.arange(width)).all())

    def _load(self, n: int) -> str:
        match read := self._reads[n]:
            case f.ReadBuffer(ref, index, stride):
                start = f"c.iteration * {stride} + " if stride else ""
                return f"{self._bindings.buffer(ref)}::fetch(in.v{n}, c, {start}{index})"
            case f.ReadArray(array, index):
                return f"{self._bindings.array(array)}::fetch(in.v{n}, c, {index})"
            case f.ReadVector(weight, index):
                vector = self._bindings.schedule.graph.weights[weight.weight]
                start = f"c.expert * {vector.expert_bytes // 4} + " if vector.experts > 1 else ""
                return f"{self._bindings.weight(weight)}::fetch(in.v{n}, c, {start}{index})"
            case f.ReadRow(weight, row, index):
                table = self._bindings.schedule.graph.weights[weight.weight]
                shape = f"{table.encoding.device_type}, {table.parts[0].shape[0]}, {table.padded_columns}"
                return f"{self._bindings.weight(weight)}::fetch_row<{shape}>(in.v{n}, c, {_SCALARS[row]}, {index})"
            case f.ReadTable(values, index, stride):
                start = self._bindings.number_table(values) + (f" + c.iteration * {stride}" if stride else "")
                return f"ptx::load_constant(in.v{n}.word, {start} + ({index}))"
            case _:
                assert_never(read)

    def _expression(self, n: int, instruction: f.Instruction) -> str:
        operands = [f"v{operand}" for operand in instruction.operands]
        match instruction:
            case f.Number(value):
                return float_literal(value)
            case f.Scalar(name):
                return f"float({_SCALARS[name]})"
            case f.ReadBuffer(ref):
                return f"{self._bindings.buffer(ref)}::value(in.v{n}, e)"
            case f.ReadArray() | f.ReadVector() | f.ReadRow() | f.ReadTable():
                return f"in.v{n}[e]"
            case f.Accumulator(way, factor):
                return f"accumulators[{way}]" + (f" * {float_literal(factor)}" if factor != 1 else "")
            case f.OperandTotal(total):
                assert self._operand is not None
                return f"totals[{self._operand.totals.index(total)}]"
            case f.Apply(function):
                return f"fn::{function}({', '.join(operands)})"
            case f.Select(index, bound):
                return f"{index} < {bound} ? {operands[0]} : {operands[1]}"
            case f.Total():
                return f"totals[{self._formula.totals.index(n)}]"
            case _:
                assert_never(instruction)
