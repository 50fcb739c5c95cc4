"""Each drafter on the kernels. The model's logits are a plain run's, and a head's are those of the CPU."""

import random
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer

from moray_kernels import KernelOptions
from moray_kernels.cuda.contest import Contest
from moray_worker.contract.request import Request
from moray_worker.contract.sampling import Sampling
from moray_worker.contract.settings import EngineSettings
from moray_worker.execution.engine import Engine
from moray_worker.execution.runner import Runner
from moray_worker.layers.collectives import Group
from moray_worker.startup.start import start_engine, start_runner
from tests.gpu.forcing import LIMITS, ForcedKernels, ForcedReference, Judge, assert_as_good, positions_told
from tests.gpu.test_graphs import on_two_ranks
from tests.kernels.inputs import CPU
from tests.support import drafters
from tests.support.checkpoints import write_checkpoint
from tests.worker.execution.adjusting import STOPS, grammars_for
from tests.worker.execution.drafting.speculating import DRAFTS, always
from tests.worker.execution.drafting.test_heads import EAGLES
from tests.worker.execution.driving import fresh_runner, generate, random_prompt

pytestmark = pytest.mark.gpu

VOCABULARY = 323
# By position: the token that every reply has there, and its draft, which is wrong one time in four.
TRUTH = random_prompt(LIMITS["max_model_len"] + 8)
DRAFTED = [
    token if random.Random(at).random() < 0.75 else (token + 1) % VOCABULARY for at, token in enumerate(TRUTH)
]


class Talk(NamedTuple):
    first_turn: list[list[int]]
    reply_tokens: int
    limits: dict[str, int]

    @property
    def prompts(self):
        """The last two come later. They go on from a reply, and repeat a prompt."""
        again = self.first_turn[0]
        return [*self.first_turn, [*again, *self.reply_to(again), 8, 9], again]

    def reply_to(self, prompt):
        return TRUTH[len(prompt) :][: self.reply_tokens]

    def settings(self, folder, config):
        return EngineSettings(model=str(folder), speculative_config=config, **self.limits)


# There are more prompts than slots.
LONG = Talk([random_prompt(length) for length in (17, 1, 150, 32, 5)], 30, LIMITS)
# Two ranks on one card take 12 ms for each collective.
BRIEF = Talk([random_prompt(17)], 12, LIMITS | {"max_num_seqs": 1, "max_num_batched_tokens": 16})


def write_case(folder, name, method):
    if method == "mtp":
        keys = {"draft_lm_head_quantization": "fp8"} if name == "qwen" else {}
        return drafters.write_with_mtp(folder, name), always("mtp", **keys)
    if method == "ngram":
        return write_checkpoint(folder, name), always("ngram")
    layout, taps, tokens, options = EAGLES[name]
    drafter = drafters.write_eagle3(folder / "drafter", layout, taps, tokens, **options)
    return write_checkpoint(folder, "gpt-oss"), always("eagle3", model=str(drafter))


class Script:
    """Decides every draft and draw from its position, and keeps the logits. It never waits for the device."""

    def __init__(self, device):
        self._truth, self._drafted = (torch.tensor(each, device=device) for each in (TRUTH, DRAFTED))
        self._of_head = torch.zeros((DRAFTS + 1, 4, VOCABULARY), device=device)  # By position, and row.

    def in_place_of_drafts(self):
        real = Runner._draw_drafts

        def draw(runner, own_logits, slots, positions):
            real(runner, own_logits, slots, positions)
            logits = runner.model.vocabulary.gather(own_logits).flatten(1)[:, :VOCABULARY]
            self._of_head[positions % (DRAFTS + 1), torch.arange(len(slots), device=slots.device)] = logits
            return self._drafted[positions].int()

        return patch.object(Runner, "_draw_drafts", draw)

    def run(self, engine, talk):
        """The logits before each token of each reply, and all that a head drew from."""
        runner, scheduler, steps, of_head = engine.runner, engine.scheduler, [], [torch.zeros(0, VOCABULARY)]
        sample = runner.sample

        def force(plan, logits):
            if logits is not None:
                width, rows = plan.capacity.width, torch.arange(len(logits), device=logits.device)
                positions = runner.model_pass.lengths[runner._words[plan.spans.sample_slots]] + rows % width
                owners = {each.slot: each.id for each in scheduler.running.values()}
                steps.append(
                    ([owners.get(slot) for slot in plan.sections().sample_slots], positions, logits.clone())
                )
                if width > 1 and runner.model.drafter:
                    drawn = self._of_head[positions % (DRAFTS + 1), rows // width]
                    of_head.append(drawn.view(-1, width, VOCABULARY)[:, :-1].flatten(0, 1))
                logits.fill_(-torch.inf).scatter_(1, self._truth[positions, None], 0)
            return sample(plan, logits)

        scheduler.speculator._guess = lambda sequence, count: DRAFTED[len(sequence.tokens) :][:count]
        whole = Sampling(logprobs=0)  # so that ranks gather their logits
        requests = [Request(i, prompt, talk.reply_tokens, whole) for i, prompt in enumerate(talk.prompts)]
        with patch.object(runner, "sample", force):
            replies = generate(engine, requests[:-2]) + generate(engine, requests[-2:])
        assert [reply.tokens for reply in replies] == list(map(talk.reply_to, talk.prompts))
        assert replies[-2].cached_tokens >= 16 + talk.reply_tokens and replies[-1].cached_tokens >= 16
        assert 0 < scheduler.speculator.accepted[-1] < scheduler.speculator.accepted[0]
        latest = {
            (owner, position): row
            for owners, positions, logits in steps
            for owner, position, row in zip(owners, positions.tolist(), logits.cpu(), strict=True)
        }
        kept = [
            latest[each.id, len(each.prompt) + at] for each in requests for at in range(talk.reply_tokens)
        ]
        return torch.stack(kept).numpy(), torch.cat([each.cpu() for each in of_head]).numpy()


def with_graphs_and_without(talk, config, folder, group, plans=None):
    device = torch.device("cuda", torch.cuda.current_device())
    script, results, published = Script(device), [], []

    def publish(plan):
        published.append(plan)
        if plans:
            plans.put(plan)

    with positions_told(), script.in_place_of_drafts():
        operations = ForcedKernels(KernelOptions(drafts=DRAFTS), device)
        graphed = start_runner(talk.settings(folder, config), operations, group)
        for runner in (graphed, fresh_runner(graphed, replace(graphed.limits, capacities=()))):
            if group.rank:
                for plan in iter(plans.get, None):
                    runner.run_alone(plan)
                continue
            results.append(script.run(Engine(runner, publish), talk))
            if runner is graphed:
                wide = {plan.capacity for plan in published if plan.capacity.width > 1}
                assert wide <= runner.model_pass.graphs.keys()
                assert not runner.model.drafter or wide <= runner.drafts.graphs.keys()
            if plans:
                plans.put(None)
    return results


def head_logits_on_cpu(talk, folder, config, dtype):
    script, operations = Script(CPU), ForcedReference(KernelOptions(dtype=dtype, drafts=DRAFTS), CPU)
    with positions_told(), script.in_place_of_drafts():
        return torch.from_numpy(script.run(start_engine(talk.settings(folder, config), operations), talk)[1])


@pytest.mark.parametrize(
    ("name", "method", "ranks"),
    [
        *((name, "mtp", 1) for name in ("qwen-moe", "qwen", "nemotron-latent")),
        *((name, "eagle3", 1) for name in ("redhat", "eagle-3.1", "nvidia")),
        *((name, "ngram", 1) for name in ("llama", "falcon-h1", "granite")),
        ("qwen-moe", "mtp", 2),
        ("redhat", "eagle3", 2),
    ],
)
def test_drafts_change_no_logits_and_a_heads_are_right(tmp_path, name, method, ranks):
    folder, config = write_case(tmp_path, name, method)
    talk = LONG if ranks == 1 else BRIEF
    work = partial(with_graphs_and_without, talk, config)
    results = on_two_ranks(work, folder) if ranks == 2 else work(folder, Group())
    judge = Judge(folder, talk.prompts, list(map(talk.reply_to, talk.prompts)))
    for of_model, _ in results:
        judge.assert_matches(torch.from_numpy(of_model))
    if method != "ngram":
        exact, rounded = (
            head_logits_on_cpu(talk, folder, config, each) for each in (torch.float32, torch.bfloat16)
        )
        can_draft = exact[0].isfinite()
        for _, of_head in results:
            assert (torch.from_numpy(of_head)[:, ~can_draft] == -torch.inf).all()
            assert_as_good(*(each[:, can_draft] for each in (torch.from_numpy(of_head), rounded, exact)))


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_steps_of_any_width_meet_no_size_that_the_start_did_not(tmp_path, monkeypatch, eager):
    monkeypatch.setattr("moray_worker.startup.start._LEAST_BYTES_WORTH_TUNING", 0)
    folder, config = write_case(tmp_path, "nemotron-h-bf16", "mtp")
    limits = {"max_num_seqs": 40, "max_model_len": 128, "max_num_batched_tokens": 112, "enforce_eager": eager}
    engine = start_engine(EngineSettings(model=str(folder), speculative_config=config, **limits))
    rng = random.Random(0)
    engine.scheduler.speculator._width = lambda rows, drafting, widest: rng.randint(1, max(1, widest))
    requests = [Request(i, random_prompt(1 + i), 9 + 2 * i, Sampling(temperature=i % 2)) for i in range(40)]
    with patch.object(Contest, "ranking", side_effect=AssertionError("a size was new")):
        assert [len(reply.tokens) for reply in generate(engine, requests)] == list(range(9, 89, 2))
    assert engine.scheduler.speculator.drafted_tokens > 500


def test_masks_follow_the_drafts_that_a_graph_made(tmp_path):
    """Digits alternate with other characters, so the mask of a neighbouring place would show."""
    folder, config = write_case(tmp_path, "nemotron-h-bf16", "mtp")
    engine, pattern = start_engine(LONG.settings(folder, config)), "([^0-9][0-9]){40}"
    requests = [
        Request(
            i, random_prompt(5), 200, Sampling(temperature=50, seed=i), STOPS, grammar=f"start: /{pattern}/"
        )
        for i in range(4)
    ]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for reply in generate(engine, requests, grammars=grammars_for(engine, folder)):
        assert re.fullmatch(pattern, tokenizer.decode(reply.tokens))
    assert engine.scheduler.speculator.accepted[0] > 10
