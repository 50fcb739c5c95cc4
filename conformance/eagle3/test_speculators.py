"""`speculators` saves a tiny random drafter, and Moray's draft logits must be that package's own."""

import pytest
import torch
from safetensors.torch import load_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig

from moray_worker.contract.request import Request
from moray_worker.contract.settings import EngineSettings
from moray_worker.startup.start import start_engine
from tests.support.checkpoints import write_checkpoint
from tests.support.drafters import EAGLE_LAYER, tapped_residuals, write_eagle3
from tests.support.oracle import Oracle
from tests.worker.execution.drafting.speculating import always, check_draft_logits, speculative, watch_drafts
from tests.worker.execution.driving import generate, random_prompt

TAPS = [0, 1, 2]


class SpeculatorsOracle:
    def __init__(self, target, weights, options):
        proposal = GreedyTokenProposalConfig(speculative_tokens=3)
        verifier = VerifierConfig(name_or_path=None, architectures=[])
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=LlamaConfig(**EAGLE_LAYER, attn_implementation="eager"),
            draft_vocab_size=100,
            eagle_aux_hidden_state_layer_ids=TAPS,
            speculators_config=SpeculatorsConfig(
                algorithm="eagle3",
                proposal_methods=[proposal],
                default_proposal_method="greedy",
                verifier=verifier,
            ),
            **options,
        )
        self.model, self._target = Eagle3DraftModel(config), target
        assert not self.model.load_state_dict(weights, strict=False).unexpected_keys

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """Its pass is for training: each round is fed the next token, which here is the next draft."""
        ids, rounds = torch.tensor([tokens[1:] + drafts]), []
        features = tapped_residuals(self._target, tokens[:-1] + [0] * len(drafts), TAPS)
        with self.model.lm_head.register_forward_hook(
            lambda *seen: rounds.append(seen[2][0, len(tokens) - 2])
        ):
            self.model(features, ids, torch.zeros_like(ids), ttt_steps=len(drafts))
        return torch.full((len(drafts), 323), -torch.inf).masked_scatter(self.model.t2d, torch.stack(rounds))


@pytest.mark.parametrize(
    "options",
    [{}, {"norm_before_fc": True, "norm_before_residual": True}, {"fc_norm": True, "norm_output": True}],
    ids=str,
)
def test_draft_logits(tmp_path, options):
    settings = EngineSettings(model=str(write_checkpoint(tmp_path / "model", "gpt-oss")), device="cpu")
    weights = load_file(
        write_eagle3(tmp_path / "random", "speculators", TAPS, 100, **options) / "model.safetensors"
    )
    oracle = SpeculatorsOracle(Oracle(settings.model).model, weights, options)
    oracle.model.save_pretrained(tmp_path / "saved")
    request = Request(0, random_prompt(40), 16)
    truths = {0: [*request.prompt, *generate(start_engine(settings), [request])[0].tokens]}
    engine = start_engine(speculative(settings, always("eagle3", model=str(tmp_path / "saved"))))
    seen = watch_drafts(engine, truths)
    generate(engine, [request])
    check_draft_logits(oracle, truths, seen)
