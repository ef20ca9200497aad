"""Decode loads a cache only from a prefill that would have computed the same one."""

import pytest
import torch


@pytest.fixture
def hand_over(instance):
    def hand_over(first, second):
        prefill, decode = instance("kv_producer", **first), instance("kv_consumer", **second)
        offer = prefill.serve({"do_remote_decode": True}).kv_transfer_params
        return prefill, decode, decode.serve(offer).finish_reason.name

    return hand_over


def rope(**parameters):
    return {"hf_overrides": {"rope_parameters": {"rope_theta": 1e4} | parameters}}


def draft(name, tokens=2):
    options = {"method": "eagle", "model": name, "num_speculative_tokens": tokens}
    return {"speculative_config": options}


def interleave(size):
    return {"parallel": {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": size}}


def long_rope(length):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    longer = rope(rope_type="longrope", original_max_position_embeddings=256, **factors)
    return longer | {"max_model_len": length}


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
DIFFERENT = {
    "RoPE's base": ({}, rope(rope_type="default", rope_theta=5e5), "hf_overrides"),
    "RoPE's scaling": ({}, rope(rope_type="linear", factor=2.0), "hf_overrides"),
    "another override": ({"hf_overrides": {"rms_norm_eps": 0.1}}, {}, "hf_overrides"),
    "LongRoPE's factors": (long_rope(256), long_rope(512), "max_model_len"),
    "version": ({"version": "0.29.0"}, {}, "vLLM's version"),
    "draft": (draft("draft"), draft("other-draft"), "the draft model"),
    "interleave size": (interleave(1), interleave(16), "interleave size"),
    "dtype": ({}, {"dtype": "bfloat16"}, "the model"),
    "dummy weights": ({"load_format": "dummy"}, {}, "the weights"),
    "weights at one path": ({}, {"weight": 1.0}, "the weights"),
    "adapter": ({"lora": "/v1"}, {"lora": "/v2"}, "LoRA"),
}
EQUIVALENT = {
    "overrides": (rope(rope_type="linear", factor=2.0),) * 2,
    "limits": ({"max_model_len": 256, "max_num_seqs": 2}, {"max_model_len": 512, "seed": 5}),
    "LongRoPE's factors": (long_rope(512), long_rope(1024)),
    "interleave size": (interleave(16), interleave(16)),
    "draft": (draft("draft", 1), draft("draft", 3)),
    "a draft in prefill alone": (draft("draft"), {}),
    "n-grams in decode alone": ({}, {"speculative_config": NGRAM}),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_cache_from_other_settings_fails_the_request(hand_over, caplog, case):
    first, second, cause = DIFFERENT[case]
    _, decode, outcome = hand_over(first, second)
    assert outcome == "ERROR"
    assert not decode.read
    (line,) = {line for line in caplog.messages if "cannot load" in line}
    assert cause in line


@pytest.mark.parametrize("case", EQUIVALENT)
def test_a_cache_from_equivalent_settings_is_loaded(hand_over, case):
    prefill, decode, outcome = hand_over(*EQUIVALENT[case])
    assert outcome == "LENGTH"
    (loaded,), (saved,) = decode.read["r"], prefill.read["r"]
    assert torch.equal(loaded, saved[: len(loaded)])
