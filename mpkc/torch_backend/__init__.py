"""`torch.compile(module, backend="mpkc")`. docs/graphs.md is its manual."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mpkc.graph.torch_report import Report
from mpkc.torch_backend.kernel import Options
from mpkc.torch_backend.nodes import drop_unseen_writes
from mpkc.torch_backend.partition import partition
from mpkc.torch_backend.placement import place
from runtime_loader.errors import UsageError

logger = logging.getLogger("mpkc")


def compile_fx(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point. Runs of supported ops become kernels, and PyTorch keeps the rest."""
    if mode is not None or not (options or {}).keys() <= Options.__annotations__.keys():
        raise UsageError(f"The mpkc backend has no modes, and its options are {', '.join(Options.__annotations__)}.")
    report, compiled = Report.begin(), module
    if _needs_gradients(module.graph):
        report.leave("the whole graph", "it needs gradients. Call it under torch.no_grad() or torch.inference_mode()")
    elif _switches_autocast(module.graph):
        report.leave("the whole graph", "it switches autocast. Do that outside the compiled code, or cast the module")
    elif traced := _trace(module, report):
        drop_unseen_writes(traced.graph)
        placeholders = traced.graph.find_nodes(op="placeholder")
        fixed = {node for node, example in zip(placeholders, examples, strict=True) if _is_parameter(example)}
        compiled = partition(traced, place(traced.graph, fixed), Options(**options or {}), report)
    logger.log(logging.INFO if report.kernels else logging.WARNING, "%s", report)
    forward: Callable[..., Any] = (compiled if report.kernels else module).forward
    return forward


def _needs_gradients(graph: torch.fx.Graph) -> bool:
    results = (node.meta.get("example_value") for node in graph.output_node().all_input_nodes)
    return any(getattr(result, "requires_grad", False) for result in results)


def _switches_autocast(graph: torch.fx.Graph) -> bool:
    """Tracing records the switch without making it, so all types after it would be wrong."""
    switches = (node.args for node in graph.find_nodes(op="call_function", target=torch.amp._enter_autocast))
    return any(enabled or torch.is_autocast_enabled(device) for device, _, enabled, *_ in switches)


def _trace(module: torch.fx.GraphModule, report: Report) -> torch.fx.GraphModule | None:
    """Traces down to ATen's ops, which each have one spelling, but leaves linear, the norms and attention whole."""
    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    had_gradients = torch.is_grad_enabled()
    try:
        return make_fx(module, tracing_mode="symbolic", pre_dispatch=True, _allow_non_fake_inputs=True)(*fakes)
    except Exception as error:  # Tracing runs users' own ops, which may raise anything.
        report.leave("the whole graph", f"it cannot be traced ({type(error).__name__})")
        return None
    finally:
        torch.set_grad_enabled(had_gradients)


def _is_parameter(example: object) -> bool:
    """A module's buffers count as parameters too. Dynamo marks them."""
    return isinstance(example, torch.nn.Parameter) or hasattr(example, "_dynamo_static_input_type")
