"""lm-eval scores a task through the server as it does with transformers."""

import socket

import numpy as np
import pytest

import mpkc
from tests.support.scripted_server import scripted_server
from tests.support.servers import HOST
from tests.support.user import POSITIONS, toy_artifact

DOCS = [
    {"question": "The tide", "options": ["turns", "is late", "ate"], "gold": 0},
    {"question": "Grüße aus", "options": ["Köln", "dem Tal", "1"], "gold": 1},
    {"question": "2 + 2 =", "options": ["3", "5", "4"], "gold": 2},
    {"question": "A bad", "options": ["idea", "day", "cab"], "gold": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}


@pytest.fixture
def offline(monkeypatch):
    """The libraries read their variables on import, which another test may have done, so names can't resolve either."""
    for name in ("HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == HOST
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


def evaluate(backend, **options):
    """The accuracy, and the log-likelihood of each request."""
    import datasets
    from lm_eval import evaluator
    from lm_eval.api.registry import get_model
    from lm_eval.api.task import ConfigurableTask

    data = datasets.DatasetDict(test=datasets.Dataset.from_list(DOCS))
    common = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "question", "num_fewshot": 0}
    tasks = {name: ConfigurableTask(config={"task": name} | common | own) for name, own in TASKS.items()}
    model = get_model(backend)(batch_size=4, max_length=POSITIONS, add_bos_token=False, **options)
    report = evaluator.evaluate(model, tasks, bootstrap_iters=0)
    scores = [score[0] for sample in report["samples"]["choose"] for score in sample["filtered_resps"]]
    scores += [sample["filtered_resps"][0] for sample in report["samples"]["perplexity"]]
    return report["results"]["choose"]["acc,none"], np.array(scores)


@pytest.mark.slow
def test_local_completions_equals_the_hf_backend(tmp_path, offline, quick_builds):
    """Rounding is what transformers' own BF16 run loses, as in the gate that every family passes."""
    out, folder = toy_artifact(tmp_path), str(tmp_path / "model")
    with scripted_server(mpkc.load(out, "cpu"), served_model_name=folder) as server:
        url = f"http://{HOST}:{server.port}/v1/completions"
        accuracy, scores = evaluate("local-completions", base_url=url, model=folder, max_retries=1)
    (expected_accuracy, expected), (_, rounded) = (
        evaluate("hf", pretrained=folder, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    assert accuracy == expected_accuracy and len(scores) == 4 * len(DOCS)
    assert np.abs(scores - expected).mean() <= 1.25 * np.abs(rounded - expected).mean()
    assert np.abs(scores - expected).max() <= 2 * np.abs(rounded - expected).max()
