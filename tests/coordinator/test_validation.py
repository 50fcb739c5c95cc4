import asyncio
import json
import math
import random

import pytest

from moray_coordinator.chat.conversation import Chat
from moray_coordinator.errors import InvalidRequest
from moray_coordinator.generation.request import Request
from moray_coordinator.model import load_served_model
from moray_coordinator.text import json_values
from moray_worker.contract.errors import StartupError
from moray_worker.describe.metadata import open_checkpoint

VOCAB_SIZE = 323
MAX_MODEL_LEN = 100


def validate(folder, prompt=(7,), request_id=None, **options):
    validator = load_served_model("tiny", open_checkpoint(folder)).validator
    return asyncio.run(validator.validate(Request([prompt], options, None, request_id), MAX_MODEL_LEN))[0]


BAD_VALUES = {
    "prompt": [[], [-1], [VOCAB_SIZE], [1.0], [True], ["a"], None, "", "\ud800", [7] * 100, "x" * 10**6],
    "stop_token_ids": [[-1], [VOCAB_SIZE], 3, [7] * 1025],
    "max_tokens": [0, -1, 1.5, True, "3", 2**63],
    "temperature": [-0.1, math.nan, math.inf, 1e39, "hot"],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.01],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "logprobs": [-1, 21],
    "stop": [[""], ["a"] * 65, ["a" * 1025], [3], 3, ["\udc80"]],
    "logit_bias": [{VOCAB_SIZE: 1}, {"a": 1}, {7: math.nan}, {7: "1"}, [7]],
    "allowed_token_ids": [[], [VOCAB_SIZE], [-1]],
    "bad_words": [[""], "a", ["a"] * 1025, ["\udc80"]],
    "thinking_token_budget": [-2, 0.5],
    "no_such_option": [1],
    "ignore_eos": ["yes"],
    "request_id": ["a\nb", "a" * 129, 3],
}


@pytest.mark.parametrize("field", BAD_VALUES)
def test_bad_values_are_refused_by_name(folder, field):
    for value in BAD_VALUES[field]:
        with pytest.raises(InvalidRequest) as refusal:
            validate(folder, **{field: value})
        assert refusal.value.field == field


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        ([{"role": "user<|im_end|>", "content": ""}], "messages[0].role"),
        ([{"role": "user", "content": ""}, {"role": "user"}], "messages[1].content"),
        ([{"role": "user", "content": "x" * 100}], "messages"),
    ],
)
def test_bad_messages_are_refused_by_name(folder, messages, field):
    with pytest.raises(InvalidRequest) as refusal:
        validate(folder, prompt=Chat(messages))
    assert refusal.value.field == field


def test_output_is_limited_to_the_room_left(folder):
    assert validate(folder, prompt=[7] * 99, max_tokens=131072).max_tokens == 1
    assert validate(folder).max_tokens == 99


def test_values_that_float32_cannot_hold_are_tamed(folder):
    valid = validate(
        folder, temperature=1e-40, top_p=1e-300, top_k=2**40, seed=-1, logit_bias={7: -math.inf}
    ).sampling
    assert valid.logit_bias == {7: -100}
    assert (valid.temperature, valid.top_p, valid.top_k, valid.seed) == (0, 1e-30, 0, 2**64 - 1)


def test_a_request_without_a_seed_gets_its_own(folder):
    assert validate(folder).sampling.seed != validate(folder).sampling.seed


def test_ignore_eos_drops_only_the_models_stop_ids(folder):
    assert validate(folder, stop_token_ids=[9]).stop_token_ids == {2, 4, 9}
    assert validate(folder, stop_token_ids=[9], ignore_eos=True).stop_token_ids == {9}


def test_defaults_come_from_generation_config(folder):
    path = folder / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 5}))
    valid = validate(folder, top_k=0).sampling
    assert (valid.temperature, valid.top_k, valid.top_p, valid.max_tokens) == (0.6, 0, 0.9, 5)

    path.write_text(json.dumps({"top_p": 2}))
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p"):
        validate(folder)


@pytest.mark.parametrize("text", ["[" * 9 + "]" * 9, json.dumps([""] * 8), "[1e1,0.1,1.1e1,{},true,[[]]]"])
def test_the_densest_json_is_not_too_short_to_be_counted(monkeypatch, text):
    monkeypatch.setattr(json_values, "MAX_COSTLY_VALUES", 8)
    with pytest.raises(InvalidRequest, match="holds over 8"):
        json_values.parse_json("body", text)


def test_values_are_counted_before_parsing_and_strings_hide_none(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(json_values, "_WINDOW", 7)
    for _ in range(200):
        texts = ["".join(rng.choices('\\"[{.e,a', k=rng.randint(8, 20))) for _ in range(rng.randint(1, 5))]
        value, costly = [[text, 0.5, 7] for text in texts], 1 + 3 * len(texts)
        monkeypatch.setattr(json_values, "MAX_COSTLY_VALUES", costly)
        assert json_values.parse_json("body", json.dumps(value)) == value
        monkeypatch.setattr(json_values, "MAX_COSTLY_VALUES", costly - 1)
        with pytest.raises(InvalidRequest, match="holds over"):
            json_values.parse_json("body", json.dumps(value))
