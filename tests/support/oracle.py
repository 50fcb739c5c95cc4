"""What transformers computes, in float32, from a checkpoint's dequantised weights."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.fp4 import dequantize, read_tensors


class Oracle:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        config = json.loads((Path(folder) / "config.json").read_text())
        config.pop("quantization_config", None)
        stored = read_tensors(folder)
        tensors = dequantize(stored)
        for name, tensor in tensors.items():
            if tensor.dim() == 3 and f"{name}_blocks" in stored:
                tensors[name] = tensor.mT.contiguous()  # It holds plain gpt-oss experts as [E, in, out].
        with tempfile.TemporaryDirectory() as plain:
            (Path(plain) / "config.json").write_text(json.dumps(config))
            save_file(tensors, Path(plain) / "model.safetensors", {"format": "pt"})
            self.model, report = AutoModelForCausalLM.from_pretrained(
                plain, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
        assert not any(report.values()), report

    @torch.no_grad()
    def logits(self, token_ids):
        """[tokens, vocab]: row i scores the token that follows `token_ids[i]`."""
        return self.model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]

    def logprobs(self, token_ids):
        return self.logits(token_ids).log_softmax(-1)

    def score(self, prompt, output):
        """The logprob of each token of `output`, from one pass."""
        rows = self.logprobs([*prompt, *output])[len(prompt) - 1 : -1]
        return rows[range(len(output)), list(output)].tolist()

    @torch.no_grad()
    def greedy(self, prompt, count):
        """The `count` likeliest next tokens, end tokens ignored, and the logprob of each."""
        tokens, logprobs, cache = [], [], None
        for _ in range(count):
            fresh = torch.tensor([tokens[-1:] or list(prompt)])
            result = self.model(fresh, cache=cache, use_cache=True)
            cache = result.cache
            best = result.logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
        return tokens, logprobs
