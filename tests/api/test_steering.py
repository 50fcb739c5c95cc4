"""Options that bar or force tokens, on real engines."""

import json

import jsonschema
import openai
import pytest

from tests.api.formats import WEATHER
from tests.api.reading import chat, complete


def test_only_allowed_tokens_are_drawn(real):
    allowed = real.client.tokenize("xyz")
    [choice] = complete(real, "Hi", allowed_token_ids=allowed, max_tokens=30)
    assert set(choice.text) == set("xyz") and len(choice.text) == 30
    assert set(chat(real, regex="[a-x]{9}", allowed_token_ids=[*allowed, 2]).text) == {"x"}
    with pytest.raises(openai.BadRequestError, match="allow no token"):
        chat(real, regex="a", allowed_token_ids=allowed)


@pytest.mark.parametrize("by_mask", [False, True])
def test_a_bad_word_is_never_completed_though_its_letters_come(real, by_mask):
    letters = real.client.tokenize("xy")
    options = {"allowed_token_ids": letters} if by_mask else {"logit_bias": dict.fromkeys(letters, 50)}
    [free] = complete(real, "xx", max_tokens=60, **options)
    [barred] = complete(real, "xx", max_tokens=60, bad_words=["xxx", " yy"], **options)
    assert "xxx" in free.text and "yy" in free.text
    assert "xx" in barred.text and "xxx" not in barred.text and "yy" not in barred.text


@pytest.mark.parametrize("name", ["real_thinker", "real_harmony"])
@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_budget_ends_the_reasoning_and_an_answer_follows(request, name, budget):
    server = request.getfixturevalue(name)
    [letter], schema = server.client.tokenize("a"), WEATHER["function"]["parameters"]
    said = chat(
        server,
        json_schema=schema | {"additionalProperties": False},
        logit_bias={letter: 50},
        thinking_token_budget=budget,
    )
    assert (said.reasoning, said.finish_reason) == ("a" * budget, "stop")
    jsonschema.validate(json.loads(said.text), schema)


def test_the_reply_after_a_budget_is_what_the_model_says_after_those_tokens(real_thinker):
    messages, options = [{"role": "user", "content": "Hi"}], {"seed": 3, "ignore_eos": True, "logprobs": 0}
    letters = real_thinker.client.tokenize("abcdef")
    options["allowed_token_ids"] = letters
    reply = real_thinker.client.generate(messages, thinking_token_budget=5, max_tokens=12, **options)
    closing = real_thinker.coordinator.model.tokenizer.added_token_ids["</think>"]
    assert (reply.token_ids[5], reply.logprobs[5], reply.usage.reasoning_tokens) == (closing, 0, 5)
    prompt = real_thinker.client.tokenize(messages) + reply.token_ids[:6]
    rest = real_thinker.client.generate(prompt, max_tokens=6, **options)
    assert reply.token_ids[6:] == rest.token_ids and reply.logprobs[6:] == pytest.approx(
        rest.logprobs, abs=1e-4
    )
    assert (len(reply.reasoning), reply.text) == (5, rest.text)

    cut = real_thinker.client.generate(messages, thinking_token_budget=5, max_tokens=6, **options)
    assert (cut.token_ids, cut.finish_reason) == (reply.token_ids[:6], "length")


def test_a_thought_within_its_budget_is_left_alone(thinker):
    thinker.will_say("Hm</think>A long answer<|im_end|>")
    assert chat(thinker, thinking_token_budget=3) == chat(thinker, thinking_token_budget=-1) == chat(thinker)
