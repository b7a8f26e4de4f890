"""Spreads a formula of one long vector with reductions, such as a norm that joins the residual, over several SMs.

As a `Map` it runs on one SM. Once its loads outgrow that SM's registers, each pass makes several round trips to L2, one
after the other, while all other SMs wait.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

from mpkc.ir import formula as f
from mpkc.ir.stages import LOAD_REGISTERS, THREADS, Stage, StageGraph
from mpkc.kernels.elementwise.tasks import Map, SplitMap
from mpkc.targets.target import Target


def split_maps(graph: StageGraph, target: Target) -> StageGraph:
    return replace(graph, stages=tuple(_split(x) if isinstance(x, Map) and _gains(x) else x for x in graph.stages))


def _gains(stage: Map) -> bool:
    formula = stage.formula
    is_one_vector = stage.rows.kind == "single" and formula.vectors == 1 and not stage.reduces
    loads = formula.size * f.count_loads(formula.instructions)
    return is_one_vector and bool(formula.totals) and loads > THREADS * LOAD_REGISTERS


def _split(stage: Map) -> SplitMap:
    whole = stage.formula
    sums, places = _needed_for(whole.totals, dict(enumerate(whole.instructions)))
    # The operand is there for its totals alone. A constant result takes no pass after theirs.
    operand = f.Formula(1, whole.size, (*sums, f.Number(0.0)), len(sums))

    def by_element(number: int, instruction: f.Instruction) -> f.Instruction:
        if isinstance(instruction, f.Total):
            return f.OperandTotal(places[number])
        if isinstance(instruction, f.Read | f.Select):
            return replace(instruction, index=instruction.index.renamed("i", "g"))
        return instruction

    rest, own_places = _needed_for([whole.result], {n: by_element(n, x) for n, x in enumerate(whole.instructions)})
    epilogue = f.Formula(whole.size, 1, rest, own_places[whole.result])
    common = {field.name: getattr(stage, field.name) for field in fields(Stage)}
    return SplitMap(**common, operand=operand, epilogue=epilogue, output=stage.output)


def _needed_for(
    results: Iterable[int], instructions: Mapping[int, f.Instruction]
) -> tuple[tuple[f.Instruction, ...], dict[int, int]]:
    """Those instructions, numbered anew, and the new number of each."""
    needed = set(results)
    for number in reversed(range(len(instructions))):
        needed.update(instructions[number].operands if number in needed else ())
    places = {number: place for place, number in enumerate(sorted(needed))}
    kept = (instructions[number] for number in places)
    return tuple(replace(x, operands=tuple(places[n] for n in x.operands)) for x in kept), places
