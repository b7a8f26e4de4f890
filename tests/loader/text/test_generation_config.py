"""Each key of generation_config.json that changes the output is obeyed, named in a warning, or refused."""

import pytest
import transformers

from runtime_loader import MpkcError, Sampling
from runtime_loader.checkpoint import open_checkpoint
from runtime_loader.text.generation_config import SAMPLING_KEYS, STOP_STRINGS, GenerationConfig
from tests.support.fake_backend import fake_engine
from tests.support.toy_tokenizers import save, write_json

HARMLESS = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version", "_from_model_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("assistant_ensemble_weight", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
"""They change only speed or the form of the result, or need an encoder or a draft model."""


def config_of(folder, values, file="generation_config.json"):
    write_json(save(folder) / file, values)
    return GenerationConfig(open_checkpoint(folder))


def warnings(folder, caplog, values, applied=()):
    caplog.clear()
    config = config_of(folder, values)
    for _ in range(2):
        config.warn_of_unapplied(applied, max_seq_len=100)
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_every_key_that_transformers_knows_is_named_unless_it_is_harmless(tmp_path, caplog):
    keys = vars(transformers.GenerationConfig()).keys() - {"eos_token_id"}
    (warning,) = warnings(tmp_path, caplog, dict.fromkeys(keys, 7))
    assert "generation_config.json" in warning
    assert {key for key in keys if f" {key}=7" not in warning} == HARMLESS & keys


@pytest.mark.parametrize(
    "values",
    [
        transformers.GenerationConfig._get_default_generation_params(),
        transformers.GenerationConfig._get_default_generation_params() | {"do_sample": True, "temperature": 0.6},
        {"suppress_tokens": [], "bad_words_ids": None, "min_new_tokens": 0, "guidance_scale": 1.0, "unheard_of": 7},
        {"typical_p": 0.5, "length_penalty": 2.0, "max_length": 100, "max_new_tokens": 4096, "stop_strings": ["a"]},
    ],
)
def test_what_changes_nothing_is_silent(tmp_path, caplog, values):
    assert warnings(tmp_path, caplog, values, (*SAMPLING_KEYS, STOP_STRINGS)) == []


def test_a_python_caller_is_told_once_of_all_that_is_not_applied(tmp_path, caplog):
    config_of(tmp_path, {"do_sample": True, "stop_strings": "a", "suppress_tokens": [7], "eos_token_id": 2})
    with fake_engine(text=open_checkpoint(tmp_path)) as engine:
        list(engine.generate([1], 1)), list(engine.submit([1], max_new_tokens=1))
    assert caplog.text.count("are not applied: do_sample=True, stop_strings='a', suppress_tokens=[7].") == 1


def test_token_0_is_a_token_and_a_long_list_is_cut(tmp_path, caplog):
    (warning,) = warnings(tmp_path, caplog, {"forced_eos_token_id": 0, "suppress_tokens": list(range(9999))})
    assert "forced_eos_token_id=0, suppress_tokens=[0, 1," in warning and len(warning) < 400


@pytest.mark.parametrize(("value", "stops"), [("END", ("END",)), (["a", "", "b"], ("a", "b")), (None, ())])
def test_stop_strings(tmp_path, value, stops):
    assert config_of(tmp_path, {"stop_strings": value}).stop_strings() == stops


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    ("config", "sampling"),
    [
        ({}, Sampling()),
        ({"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1}, Sampling(repetition_penalty=1.1)),
        ({"do_sample": True, "top_k": None}, Sampling(temperature=1, top_k=50)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 0, "min_p": 0.1}, Sampling(temperature=0.6, min_p=0.1)),
    ],
)
def test_sampling_defaults(tmp_path, file, config, sampling):
    assert config_of(tmp_path, config, file).sampling() == sampling


@pytest.mark.parametrize(
    "values",
    [
        {"do_sample": "false"},
        {"do_sample": []},
        {"do_sample": True, "top_p": "0.9"},
        {"do_sample": True, "top_k": 0.5},
        {"repetition_penalty": "1.1"},
        {"stop_strings": [7]},
        {"stop_strings": {"a": "b"}},
    ],
    ids=str,
)
def test_a_wrong_type_is_refused_by_name(tmp_path, values):
    config = config_of(tmp_path, values)
    with pytest.raises(MpkcError, match=rf"generation_config.json.*{list(values)[-1]} must be"):
        config.sampling(), config.stop_strings()
