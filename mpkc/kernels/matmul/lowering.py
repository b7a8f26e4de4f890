"""A `MatMul` as a stage. The number of rows decides the inner loop."""

from typing import Any

from mpkc.ir import ops
from mpkc.ir.graph import Value
from mpkc.ir.lowering import Fusion, lowers
from mpkc.kernels.experts.lowering import add_expert_matmul
from mpkc.kernels.matmul.prefill import MmaPrefillMatmul, PrefillMatmul
from mpkc.kernels.matmul.tasks import BatchMatmul, Matmul, batch_tiles
from runtime_loader.weights.origins import Origin


@lowers(ops.MatMul)
def add_matmul(fusion: Fusion, matmul: Value, op: ops.MatMul) -> None:
    operand, epilogue, result = fusion.matmul_formulas(matmul)
    name, kind = "+".join(_label(weight.origin) for weight in op.weights), fusion.rows_of(matmul).kind
    fields: dict[str, Any] = {
        "matrix": fusion.pack(matmul),
        "encoding": op.weights[0].encoding,
        "ways": matmul.size // result.size,
        "heads": op.heads,
        "operand": operand,
        "epilogue": epilogue,
        "output": fusion.write(result, name),
    }
    if kind == "batch":
        fields["tiles"] = batch_tiles(fields["encoding"], fusion.movable_registers)
    if op.choices:
        add_expert_matmul(fusion, matmul, op, name, fields)
    elif kind == "prefill":
        fields |= {
            "tasks": fusion.sms,
            "sms": fusion.sms,
            "cluster": 2 if fusion.has_wgmma and fusion.sms % 2 == 0 else 1,
        }
        fusion.add(PrefillMatmul if fusion.has_wgmma else MmaPrefillMatmul, name, matmul, **fields)
    else:
        fusion.add(Matmul if kind == "single" else BatchMatmul, name, matmul, **fields)


def _label(origin: Origin) -> str:
    if origin.recipe:
        return f"{origin.recipe.operation}({','.join(map(_label, origin.recipe.parts))})"
    return origin.name.removesuffix(".weight").rpartition(".")[2]
