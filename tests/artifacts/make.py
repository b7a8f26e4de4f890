"""`python -m tests.artifacts.make` adds what the folder of the current format version lacks, and pins its bytes.

It replaces nothing. Only a release may write into the folder of a released format: run this file with `PYTHONPATH` set
to a checkout of that release.

| In the folder | What it is |
|---|---|
| `artifact`, `dense`, `experts`, `int4`, `ranks`, `varied` | The artifacts of `MODELS` |
| `function`, `block` | A saved graph |
| `results/` | What transformers or PyTorch gives for each of those |
| `expected.json` | Prompts for `artifact`, with the tokens that transformers gives |
| `tuning.json`, `dense-tuning.json` | A search's result for a function, and the tuning of `dense` |
| `rewrites.json` | The stages that the shipped tunings and other plans give |
| `device.zip` | The headers that `ir/kernel.cu` includes, with the host harness that could run them |

In `v1`, the kernels of `artifact`, `varied` and `function` are older than the headers in `device.zip`.
"""

import hashlib
import json
import tempfile
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import torch

import mpkc
from mpkc.codegen.nvrtc import HEADER_FOLDERS
from mpkc.oracle import run_reference
from mpkc.passes import lower_to_stages
from mpkc.pipeline.stored_graph import read_graph
from mpkc.pipeline.tuning import Subject, Tuning, shipped_tunings
from mpkc.targets.plan import Plan, Step
from runtime_loader.artifact.folder import open_artifact
from runtime_loader.artifact.manifest import FORMAT_VERSION
from tests.support import functions, host_gpu, rewrites
from tests.support.other_toys import write_other_toy
from tests.support.quantized.toys import quantize_toy
from tests.support.toys import END_ID, toy_tokens, write_toy

HERE = Path(__file__).parent
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
MIXTURE = SIZES | {"intermediate_size": 128, "num_local_experts": 3, "sliding_window": 9, "tie_word_embeddings": True}
TOKENS = 72
"""The length of a stored text, which ends in its second KV page."""
PROMPT_LENGTHS = (70, 12)
NEW_TOKENS = 5
MARGIN = 0.2
"""Between the two largest logits of every step. Rounding moves them by about a twentieth of it."""


def _dense(folder):
    return write_toy(folder, "qwen3", tokenizer=True, head_dim=16, **SIZES)


def _experts(folder):
    sizes = {"moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    return write_other_toy(folder, "qwen3_moe", tie_word_embeddings=True, **SIZES | sizes)


def _int4(folder):
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
    return quantize_toy(write_toy(folder.with_name("twin"), "llama", **sizes), folder, "awq-32")


MODELS = {
    "artifact": (_dense, {"sms": 3}),
    "dense": (_dense, {"tuning": HERE / f"v{FORMAT_VERSION}" / "dense-tuning.json"}),
    "experts": (_experts, {}),
    "int4": (_int4, {}),
    "ranks": (lambda folder: write_toy(folder, "qwen2", tie_word_embeddings=True, **SIZES), {"gpus": 2}),
    "varied": (
        lambda folder: write_other_toy(folder, "mixtral", **MIXTURE),
        {"target": ["h100", "a100"], "gpus": 2, "quantize": "fp8"},
    ),
}
"""How to write each checkpoint, and the options of its build."""


def build_model(out):
    write, options = MODELS[out.name]
    with tempfile.TemporaryDirectory() as temporary:
        options = {"target": "h100", "sms": 2, "bundle_weights": True, "no_cache": True} | options
        mpkc.build(write(Path(temporary, "toy")), out, **options)


def store_dense_tuning(path):
    """It has a step, and settings for stages that exist only once the build has merged their products."""
    with tempfile.TemporaryDirectory() as temporary:
        out = mpkc.build(_dense(Path(temporary, "toy")), Path(temporary, "out"), target="h100", sms=2, max_batch=1)
        graph, target = read_graph(open_artifact(out))
    plan = Plan(steps=[Step(rule="move_scale_out", site=0)], ring_slots=4)
    stages = lower_to_stages(graph, target.planned(plan))
    for key, stage in zip(stages.keys, stages.stages, strict=True):
        if len(stage.options(target.sms).get("tasks", ())) > 1 and "proj" in key:
            plan = plan.with_stage(key, tasks=1)
    Tuning(subject=Subject.of(graph, target), plan=plan, context=96, untuned_ms=1, tuned_ms=1).save(path)


def store_logits(path):
    """Of a text on which transformers' BF16 run has no outlier, which would be an expert that was a close call."""
    out = path.parents[1] / path.stem
    origins = open_artifact(out).manifest.kernel.origins()
    for seed in count():
        tokens = toy_tokens(TOKENS, 301, seed)
        reference = run_reference(out / "weights", tokens, origins=origins)
        if reference.bf16_errors.max() < 3 * np.median(reference.bf16_errors):
            break
    np.savez(path, tokens=tokens, logits=reference.logits, bf16_errors=reference.bf16_errors)


def store_outputs(path):
    keys, values = functions.noise(2, 2, 2, 70, 16)
    case, inputs = (
        functions.attention_block(with_past=True),
        {"x": functions.noise(2, 48), "keys": keys, "values": values},
    )
    exact = case.expected(torch.float64, **inputs)
    bf16_error = functions.error(case.expected(torch.bfloat16, **inputs), exact)
    np.savez(path, y=exact.numpy(), bf16_error=bf16_error, **{name: x.float().numpy() for name, x in inputs.items()})


def greedy_answer(model, prompt):
    """None if it ends early or any step is a close call."""
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        logits = run_reference(model, tokens).logits[-1]
        second, first = np.argsort(logits)[-2:].tolist()
        if logits[first] - logits[second] < MARGIN or first == END_ID:
            return None
        tokens.append(first)
    return tokens[len(prompt) :]


def clear_case(model, length):
    prompts = (toy_tokens(length, 301, seed) for seed in count(1000 * length))
    return next({"prompt": prompt, "answer": answer} for prompt in prompts if (answer := greedy_answer(model, prompt)))


def store_answers(path):
    cases = [clear_case(path.parent / "artifact" / "weights", length) for length in PROMPT_LENGTHS]
    path.write_text(json.dumps(cases) + "\n")


def store_rewrites(path):
    outcomes = {name: rewrites.outcome(graph, target) for name, graph, target in rewrites.cases(shipped_tunings())}
    path.write_text(json.dumps(outcomes, indent=0) + "\n")


def store_device_code(path):
    """The harness's ptx.cuh takes the place of the real one."""
    sources = [(root, file) for root in (*HEADER_FOLDERS, host_gpu.HERE) for file in sorted(root.rglob("*"))]
    files = {file.relative_to(root).as_posix(): file for root, file in sources if file.suffix in (".cuh", ".cpp", ".h")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)


def save_function(out):
    functions.attention_block(with_past=True, rows=2, sms=2).graph.save(out)


WRITERS = {
    "dense-tuning.json": store_dense_tuning,
    **dict.fromkeys(MODELS, build_model),
    **{f"results/{name}.npz": store_logits for name in MODELS},
    "function": save_function,
    "block": save_function,
    "results/function.npz": store_outputs,
    "expected.json": store_answers,
    "tuning.json": lambda path: functions.lora().graph.superoptimize(timed=False).tuning.save(path),
    "rewrites.json": store_rewrites,
    "device.zip": store_device_code,
}


def checksums(folder):
    """As `sha256sum` prints them."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(HERE).as_posix()}" for path in files]


def main():
    folder, pins = HERE / f"v{FORMAT_VERSION}", HERE / "SHA256SUMS"
    for name, write in WRITERS.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
            print(f"Wrote {path}")
    pinned = pins.read_text().splitlines() if pins.exists() else []
    pins.write_text("".join(f"{line}\n" for line in dict.fromkeys([*pinned, *checksums(folder)])))


if __name__ == "__main__":
    main()
