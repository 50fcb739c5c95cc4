"""Tiny draft heads in their published layouts, and what transformers' own modules make of them.

An oracle's `draft_logits(tokens, drafts)` has a row for each draft: the logits that it is drawn from.
"""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import write_checkpoint, write_tensors
from tests.support.layouts import RandomTensors
from tests.support.oracle import Oracle

EAGLE_LAYER = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 128,
    "vocab_size": 323,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
    "attention_bias": True,
}


def write_with_mtp(folder, name):
    """The head's blocks are those of a second, shorter checkpoint, which is left in `folder / "donor"`."""
    is_qwen = name.startswith("qwen")
    layers = (
        {"num_hidden_layers": 1, "full_attention_interval": 1}
        if is_qwen
        else {"hybrid_override_pattern": "*E"}
    )
    donor = load_file(write_checkpoint(folder / "donor", name, seed=1, **layers) / "model.safetensors")
    tensors = RandomTensors(2)
    # transformers takes the kind of the head's norms from the last layer, which attends in the real models.
    write_checkpoint(folder, name, **({"num_hidden_layers": 2} if is_qwen else {}))
    tensors.update(load_file(folder / "model.safetensors"))
    for stored, tensor in donor.items():
        if inside := re.search(r"\.layers\..*", stored):
            tensors[f"mtp{inside[0]}"] = tensor
    if is_qwen:
        tensors["mtp.norm.weight"] = donor["model.language_model.norm.weight"]
        for part in ("embedding", "hidden"):
            tensors.normal(f"mtp.pre_fc_norm_{part}.weight", (128,), 0.3)
    else:
        tensors["mtp.layers.1.final_layernorm.weight"] = donor["backbone.norm_f.weight"]
        tensors.matrix("mtp.layers.0.eh_proj.weight", (128, 256))
        for part in ("enorm", "hnorm"):
            tensors.norm(f"mtp.layers.0.{part}", 128)
    write_tensors(folder, {name: tensor.clone() for name, tensor in tensors.items()})
    return folder


def write_eagle3(folder, layout, taps, draft_vocab_size=None, **options):
    """Without `draft_vocab_size` it has no embedding or head of its own. `taps` may be empty."""
    folder.mkdir(parents=True)
    tensors, layer = RandomTensors(3), "layers.0" if layout == "speculators" else "midlayer"
    for module, rows, columns in (("q", 256, 256), ("k", 128, 256), ("v", 128, 256), ("o", 128, 256)):
        tensors.linear(f"{layer}.self_attn.{module}_proj", rows, columns, bias=True)
    for module, rows, columns in (("gate", 96, 128), ("up", 96, 128), ("down", 128, 96)):
        tensors.linear(f"{layer}.mlp.{module}_proj", rows, columns)
    norms = [f"{layer}.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")]
    for module in ("norm", *norms, *(f"fc_norm.{at}" for at in range(len(taps)) if options.get("fc_norm"))):
        tensors.norm(module, 128)
    if options.get("norm_before_fc"):
        tensors.norm("input_norm", 128 * len(taps))
    if taps:
        tensors.linear("fc", 128, 128 * len(taps))
    if draft_vocab_size:
        tokens = torch.randperm(323, generator=tensors.generator)[:draft_vocab_size].sort().values
        tensors["d2t"], tensors["t2d"] = (
            tokens - torch.arange(len(tokens)),
            torch.isin(torch.arange(323), tokens),
        )
        tensors.matrix("lm_head.weight", (draft_vocab_size, 128), 2.0)
        tensors.normal("embed_tokens.weight", (323, 128), 1.0)
    write_tensors(folder, tensors)
    config, tapped = {"draft_vocab_size": draft_vocab_size or 323}, {"eagle_aux_hidden_state_layer_ids": taps}
    if layout == "speculators":
        config |= (
            {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_LAYER} | tapped | options
        )
    else:
        config |= EAGLE_LAYER | {"eagle_config": {"use_aux_hidden_state": bool(taps)} | tapped | options}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class _HeadOracle:
    """It numbers rows as the papers do, with no row for position 0, and keeps no cache."""

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        features, ids, rows = self.features(tokens[:-1]), tokens[1:], []
        for draft in drafts:
            logits, fed_back = self.head(torch.tensor([ids]), features)
            rows.append(logits[0, -1])
            features, ids = torch.cat((features, fed_back[:, -1:]), dim=1), [*ids, draft]
        return torch.stack(rows)

    def features(self, tokens):
        return self.target.model(torch.tensor([tokens]), use_cache=False).last_hidden_state


class QwenMtpOracle(_HeadOracle):
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM
        from transformers.modeling_layers import MtpModel

        self.target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.target.config.num_mtp_layers, self.target.config.mtp_layer_types = 1, ["full_attention"]
        self._mtp = MtpModel.from_pretrained(self.target).float()

    def head(self, ids, features):
        hidden = self._mtp.forward_layer(0, features, torch.arange(ids.shape[1])[None], None, input_ids=ids)
        return self.target.lm_head(hidden), hidden


def _rms_norm(x, weight, epsilon):
    return torch.nn.functional.rms_norm(x, weight.shape, weight.float(), epsilon)


class NemotronMtpOracle(_HeadOracle):
    def __init__(self, folder):
        self.target, self._blocks = Oracle(folder).model, Oracle(folder / "donor").model.model
        self._tensors = load_file(folder / "model.safetensors")

    def head(self, ids, features):
        own = {
            name: self._tensors[f"mtp.layers.0.{name}.weight"].float()
            for name in ("enorm", "hnorm", "eh_proj")
        }
        inputs = (self.target.get_input_embeddings()(ids), own["enorm"]), (features, own["hnorm"])
        both = torch.cat([_rms_norm(x, weight, 1e-5) for x, weight in inputs], dim=-1)
        hidden = self._blocks(inputs_embeds=both @ own["eh_proj"].T, use_cache=False).last_hidden_state
        return self.target.lm_head(hidden), hidden


def tapped_residuals(model, tokens, taps):
    """What enters each of those layers, or the final norm, side by side."""
    seen, modules = {}, [*model.model.layers, model.model.norm]
    hooks = [
        modules[at].register_forward_pre_hook(lambda _, given, at=at: seen.update({at: given[0]}))
        for at in taps
    ]
    model.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat([seen[at] for at in taps], dim=-1)


class Eagle3Oracle(_HeadOracle):
    def __init__(self, target, folder, taps, **options):
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

        stored = load_file(Path(folder) / "model.safetensors")
        self._own = {name.replace("midlayer", "layers.0"): tensor.float() for name, tensor in stored.items()}
        self.target, self._taps, self._options = target, taps, options
        config = LlamaConfig(**EAGLE_LAYER, attn_implementation="sdpa")
        self._layer, self._rope = LlamaDecoderLayer(config, 0), LlamaRotaryEmbedding(config)
        for name, parameter in self._layer.named_parameters():
            parameter.data = self._own[f"layers.0.{name}"]  # Some are twice as wide as a Llama's.

    def _norm(self, x, module):
        return _rms_norm(x, self._own[f"{module}.weight"], EAGLE_LAYER["rms_norm_eps"])

    def features(self, tokens):
        if not self._taps:
            return super().features(tokens)
        x = tapped_residuals(self.target, tokens, self._taps)
        if self._options.get("norm_before_fc"):
            x = self._norm(x, "input_norm")
        if self._options.get("fc_norm"):
            x = torch.cat([self._norm(part, f"fc_norm.{at}") for at, part in enumerate(x.split(128, -1))], -1)
        return x @ self._own["fc.weight"].T

    def head(self, ids, features):
        layer, own, normed = self._layer, self._own, self._norm(features, "layers.0.hidden_norm")
        embedded = own.get("embed_tokens.weight", self.target.get_input_embeddings().weight)[ids]
        both = torch.cat((layer.input_layernorm(embedded), normed), dim=-1)
        turns = self._rope(both, torch.arange(ids.shape[1])[None])
        attended = layer.self_attn(both, position_embeddings=turns, attention_mask=None)[0]
        hidden = attended + (normed if self._options.get("norm_before_residual") else features)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        out = self._norm(hidden, "norm")
        logits = out @ own.get("lm_head.weight", self.target.lm_head.weight).T
        if "t2d" in own:
            logits = torch.full((*ids.shape, 323), -torch.inf).masked_scatter(own["t2d"].bool(), logits)
        return logits, out if self._options.get("norm_output") else hidden
