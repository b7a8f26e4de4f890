"""Builds a program of `tests.support.dialects`, runs it, and compares it with its reading in PyTorch."""

import json

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file

from mpkc.ir import builder, ops
from mpkc.oracle import MEAN_ALLOWANCE
from runtime_loader import Function
from runtime_loader.artifact.manifest import ModelInfo
from tests.support.devices import write_graph_artifact
from tests.support.dialects import GraphDialect, TorchDialect
from tests.support.matching import EXACT_ERROR
from tests.support.toys import toy_tokens


def trace(program):
    outputs = program(GraphDialect())
    return builder.decoder(outputs["logits"]) if "logits" in outputs else builder.function(**outputs)


def side_by_side(programs):
    """Many stateless programs as one, which saves compiling each."""
    return lambda m: {
        f"{number}.{name}": output
        for number, program in enumerate(programs)
        for name, output in program(_Prefixed(m, number)).items()
    }


class _Prefixed:
    """A dialect that keeps a program's inputs and weights apart from those of others."""

    def __init__(self, dialect, prefix):
        self._dialect, self._prefix = dialect, prefix

    def __getattr__(self, method):
        function = getattr(self._dialect, method)
        if method not in ("input", "parameter", "linear", "layer_norm", "rms_norm"):
            return function
        return lambda *given, **options: function(
            *(f"{self._prefix}.{x}" if isinstance(x, str) else x for x in given), **options
        )


def write_weights(folder, graph, config=None):
    """Lively values that BF16 holds exactly."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in sorted(graph.tensors.items()):
        mean, std = (0, shape[-1] ** -0.5) if len(shape) > 1 else (name.endswith(".weight"), 0.3)
        tensors[name] = rng.normal(mean, std, shape).astype(ml_dtypes.bfloat16).astype(np.float32)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config or {}))
    # A checkpoint must hold a tensor, even if the graph needs none.
    save_file(tensors or {"unused": np.zeros(1, np.float32)}, folder / "model.safetensors", {"format": "pt"})
    return tensors


def build_graph(device, folder, graph, **target_changes):
    info = None
    if sample := graph.outputs.get("next_token"):
        size = sample.inputs[0].size
        info = ModelInfo(name="graph", model_type="graph", vocab_size=size, max_seq_len=512, settings=(), tied={})
    return write_graph_artifact(folder, device.compile(graph, device.target(**target_changes)), info)


class Trial:
    """A program with weights, inputs for a number of steps, and PyTorch's outputs as {name: [step, element]}."""

    def __init__(self, folder, program, steps):
        self.folder, self.graph, self._program = folder, trace(program), program
        self._tensors = write_weights(folder, self.graph)
        if sample := self.graph.outputs.get("next_token"):
            self._inputs = [{"token": token} for token in toy_tokens(steps, sample.inputs[0].size)]
        else:
            rng = np.random.default_rng(1)
            sizes = {value.op.name: value.size for value in self.graph.values if isinstance(value.op, ops.Input)}
            self._inputs = [{name: rng.normal(0.3, 1, size) for name, size in sizes.items()} for _ in range(steps)]
        self.expected = self.run_torch(torch.float64)

    def run_torch(self, dtype):
        dialect = TorchDialect(self._tensors, dtype)
        return _stack([dialect.step(self._program, **inputs) for inputs in self._inputs])

    def run(self, engine):
        if "next_token" in self.graph.outputs:
            return {"logits": engine.logits([inputs["token"] for inputs in self._inputs])}
        outputs = engine(**_stack(self._inputs))
        outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(self.graph.outputs, outputs)
        return {name: output.reshape(len(output), -1) for name, output in outputs.items()}

    def errors(self, outputs):
        """The relative L2 error of each output, over all steps."""
        assert outputs.keys() == self.expected.keys()
        return {name: np.linalg.norm(outputs[name] - x) / np.linalg.norm(x) for name, x in self.expected.items()}


def assert_program_matches(device, folder, program, steps=8, **target_changes):
    trial = Trial(folder, program, steps)
    allowed = trial.errors(trial.run_torch(torch.bfloat16))
    with device.load(build_graph(device, folder, trial.graph, **target_changes)) as engine:
        for name, error in trial.errors(trial.run(engine)).items():
            assert error <= max(EXACT_ERROR, MEAN_ALLOWANCE * allowed[name]), name
        if device.name == "emulator":
            stop_rounding(engine)
            for name, error in trial.errors(trial.run(engine)).items():
                assert error <= EXACT_ERROR, name


def stop_rounding(engine):
    (engine.launcher.emulator if isinstance(engine, Function) else engine.backend).exact = True


def _stack(steps):
    return {name: np.stack([outputs[name] for outputs in steps]) for name in steps[0]}
