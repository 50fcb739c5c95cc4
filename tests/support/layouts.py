"""Random tensors under the names, shapes and types that each family is published with."""

from fnmatch import fnmatch

import torch

_E2M1_RMS = 2.93


class RandomTensors(dict):
    """Scaled so that every part, biases and norms included, visibly changes the output."""

    def __init__(self, seed, method=None, excluded=()):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.method = method
        self.excluded = excluded

    def normal(self, name, shape, std, mean=0.0, dtype=torch.bfloat16):
        self[name] = torch.empty(shape).normal_(mean, std, generator=self.generator).to(dtype)

    def norm(self, module, width):
        self.normal(f"{module}.weight", (width,), 0.2, mean=1.0)

    def linear(self, module, rows, columns, gain=1.0, bias=False):
        method = None if any(fnmatch(module, pattern) for pattern in self.excluded) else self.method
        self.matrix(f"{module}.weight", (rows, columns), gain, method)
        if bias:
            self.normal(f"{module}.bias", (rows,), 0.2 * gain)

    def matrix(self, name, shape, gain=1.0, method=None):
        *leading, columns = shape
        std = gain / columns**0.5
        if method == "mxfp4":
            exponent = 127 + round(torch.tensor(std / _E2M1_RMS).log2().item())
            self[f"{name}_blocks"] = self._bytes((*leading, columns // 32, 16), 0, 256)
            self[f"{name}_scales"] = self._bytes((*leading, columns // 32), exponent - 1, exponent + 2)
        elif method == "nvfp4":
            self[name] = self._bytes((*leading, columns // 2), 0, 256)
            # These bytes are the E4M3 values from 64 to 240.
            self[f"{name}_scale"] = self._bytes((*leading, columns // 16), 104, 120).view(torch.float8_e4m3fn)
            scale = std / _E2M1_RMS / 150
            self.normal(f"{name}_scale_2", (), 0.2 * scale, mean=scale, dtype=torch.float32)
            self[f"{name.removesuffix('weight')}input_scale"] = torch.tensor(0.01)
        else:
            self.normal(name, shape, std)

    def _bytes(self, shape, low, high):
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.uint8)


def _ends(tensors, config, embedding, final_norm, embedding_gain=1.0, head_gain=1.0):
    shape = (config["vocab_size"], config["hidden_size"])
    tensors.normal(f"{embedding}.weight", shape, embedding_gain)
    if config["tie_word_embeddings"]:
        # With a norm of one sign, a tied model would only repeat its last token.
        tensors.normal(f"{final_norm}.weight", shape[1:], 2.0 * head_gain / embedding_gain / shape[1] ** 0.5)
    else:
        tensors.matrix("lm_head.weight", shape, 2.0 * head_gain)
        tensors.norm(final_norm, config["hidden_size"])


def _attention(tensors, config, module, key_gain=1.0, out_gain=1.0):
    hidden, bias = config["hidden_size"], config["attention_bias"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    tensors.linear(f"{module}.q_proj", queries, hidden, bias=bias)
    tensors.linear(f"{module}.k_proj", keys, hidden, key_gain, bias)
    tensors.linear(f"{module}.v_proj", keys, hidden, bias=bias)
    tensors.linear(f"{module}.o_proj", hidden, queries, out_gain, bias)


def _mamba(tensors, config, module, heads, head_dim, state_width, norm=True, in_gain=1.0, out_gain=1.0):
    hidden, inner = config["hidden_size"], heads * head_dim
    channels = inner + 2 * state_width
    tensors.linear(f"{module}.in_proj", inner + channels + heads, hidden, in_gain)
    tensors.normal(f"{module}.conv1d.weight", (channels, 1, 4), 0.4)
    tensors.normal(f"{module}.conv1d.bias", (channels,), 0.2)
    tensors.normal(f"{module}.A_log", (heads,), 1.0, mean=-0.5)
    tensors.normal(f"{module}.D", (heads,), 0.3, mean=1.0)
    tensors.normal(f"{module}.dt_bias", (heads,), 1.0, mean=-2.5)
    if norm:
        tensors.norm(f"{module}.norm", inner)
    tensors.linear(f"{module}.out_proj", hidden, inner, out_gain)


def _mlp(tensors, config, module, width, gate_gain=None, out_gain=1.0):
    hidden, bias = config["hidden_size"], config.get("mlp_bias")
    if gate_gain is not None:
        tensors.linear(f"{module}.gate_proj", width, hidden, gate_gain, bias)
    tensors.linear(f"{module}.up_proj", width, hidden, bias=bias)
    tensors.linear(f"{module}.down_proj", hidden, width, out_gain, bias)


def llama(tensors, config):
    _ends(tensors, config, "model.embed_tokens", "model.norm")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", config["hidden_size"])
        tensors.norm(f"{layer}.post_attention_layernorm", config["hidden_size"])
        _attention(tensors, config, f"{layer}.self_attn")
        _mlp(tensors, config, f"{layer}.mlp", config["intermediate_size"], gate_gain=1.0)


def gpt_oss(tensors, config):
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    method, tensors.method = tensors.method, None
    _ends(tensors, config, "model.embed_tokens", "model.norm")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        _attention(tensors, config, f"{layer}.self_attn")
        tensors.normal(f"{layer}.self_attn.sinks", (config["num_attention_heads"],), 1.0, mean=1.0)
        tensors.linear(f"{layer}.mlp.router", experts, hidden, bias=True)
        # The first gain is large enough for some activations to reach the clamp at 7.
        for part, rows, columns, gain in ("gate_up", 2 * width, hidden, 3.0), ("down", hidden, width, 0.2):
            name = f"{layer}.mlp.experts.{part}_proj"
            tensors.matrix(name, (experts, rows, columns), gain, method)
            if method is None:
                tensors[name] = tensors[name].mT.contiguous()
            tensors.normal(f"{name}_bias", (experts, rows), 0.2)


def nemotron_h(tensors, config):
    hidden = config["hidden_size"]
    _ends(tensors, config, "backbone.embeddings", "backbone.norm_f")
    if config.get("num_nextn_predict_layers"):
        tensors.matrix("mtp.layers.0.eh_proj.weight", (hidden, 2 * hidden))
    for index, kind in enumerate(config["hybrid_override_pattern"]):
        tensors.norm(f"backbone.layers.{index}.norm", hidden)
        mixer = f"backbone.layers.{index}.mixer"
        if kind == "M":
            state_width = config["n_groups"] * config["ssm_state_size"]
            _mamba(tensors, config, mixer, config["mamba_num_heads"], config["mamba_head_dim"], state_width)
        elif kind == "*":
            _attention(tensors, config, mixer)
        elif kind == "-":
            _mlp(tensors, config, mixer, config["intermediate_size"], out_gain=0.5)
        else:
            experts = config["n_routed_experts"]
            tensors.normal(f"{mixer}.gate.weight", (experts, hidden), hidden**-0.5, dtype=torch.float32)
            tensors.normal(f"{mixer}.gate.e_score_correction_bias", (experts,), 0.1, dtype=torch.float32)
            unbiased = config | {"mlp_bias": False}
            if latent := config.get("moe_latent_size"):
                tensors.linear(f"{mixer}.fc1_latent_proj", latent, hidden)
                tensors.linear(f"{mixer}.fc2_latent_proj", hidden, latent)
                unbiased["hidden_size"] = latent
            for expert in range(experts):
                width = config["moe_intermediate_size"]
                _mlp(tensors, unbiased, f"{mixer}.experts.{expert}", width, out_gain=0.4)
            width = config["moe_shared_expert_intermediate_size"]
            _mlp(tensors, config, f"{mixer}.shared_experts", width, out_gain=0.4)


def nemotron_h_plain_modules(pattern):
    """As published: attention, and a Mamba layer just before it, stay in BF16."""
    modules = ["lm_head"]
    for index, kind in enumerate(pattern):
        parts = ["q", "k", "v", "o"] if kind == "*" else ["in", "out"] * pattern.startswith("M*", index)
        modules += [f"backbone.layers.{index}.mixer.{part}_proj" for part in parts]
    return modules


def falcon_h1(tensors, config):
    """Each matrix is as much larger as its multiplier is small, as training leaves them."""

    def gain(name):
        return 1 / config[f"{name}_multiplier"]

    _ends(tensors, config, "model.embed_tokens", "model.final_layernorm", gain("embedding"), gain("lm_head"))
    state_width = config["mamba_n_groups"] * config["mamba_d_state"]
    mamba_shape = config["mamba_n_heads"], config["mamba_d_head"], state_width, config["mamba_rms_norm"]
    mlp_gains = [1 / multiplier for multiplier in config["mlp_multipliers"]]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", config["hidden_size"])
        tensors.norm(f"{layer}.pre_ff_layernorm", config["hidden_size"])
        _attention(tensors, config, f"{layer}.self_attn", gain("key"), gain("attention_out"))
        _mamba(tensors, config, f"{layer}.mamba", *mamba_shape, 3 * gain("ssm_in"), gain("ssm_out"))
        _mlp(tensors, config, f"{layer}.feed_forward", config["intermediate_size"], *mlp_gains)


def granitemoehybrid(tensors, config):
    hidden, experts, out_gain = (
        config["hidden_size"],
        config["num_local_experts"],
        1 / config["residual_multiplier"],
    )
    embedding_gain = 1 / config["embedding_multiplier"]
    _ends(tensors, config, "model.embed_tokens", "model.norm", embedding_gain, config["logits_scaling"])
    mamba_shape = (
        config["mamba_n_heads"],
        config["mamba_d_head"],
        config["mamba_n_groups"] * config["mamba_d_state"],
    )
    for index, kind in enumerate(config["layer_types"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        if kind == "mamba":
            _mamba(tensors, config, f"{layer}.mamba", *mamba_shape, out_gain=out_gain)
        else:
            heads = config | {"head_dim": hidden // config["num_attention_heads"]}
            _attention(tensors, heads, f"{layer}.self_attn", key_gain=8.0, out_gain=out_gain)
        mlps = [("shared_mlp", (), config["shared_intermediate_size"])]
        if experts:
            tensors.linear(f"{layer}.block_sparse_moe.router.layer", experts, hidden)
            mlps.append(("block_sparse_moe", (experts,), config["intermediate_size"]))
        for module, stack, width in mlps:
            tensors.matrix(f"{layer}.{module}.input_linear.weight", (*stack, 2 * width, hidden))
            tensors.matrix(f"{layer}.{module}.output_linear.weight", (*stack, hidden, width), out_gain)


def qwen(tensors, config):
    hidden, is_next = config["hidden_size"], config["model_type"] == "qwen3_next"
    root = "model" if is_next else "model.language_model"
    _ends(tensors, config, f"{root}.embed_tokens", f"{root}.norm")
    tensors[f"{root}.norm.weight"] -= 1
    tensors.matrix("mtp.fc.weight", (hidden, 2 * hidden))
    if not is_next:
        tensors.matrix("model.visual.pos_embed.weight", (16, 32))
    for index in range(config["num_hidden_layers"]):
        layer = f"{root}.layers.{index}"
        tensors.normal(f"{layer}.input_layernorm.weight", (hidden,), 0.2)
        tensors.normal(f"{layer}.post_attention_layernorm.weight", (hidden,), 0.2)
        if (index + 1) % config["full_attention_interval"]:
            _delta_net(tensors, config, f"{layer}.linear_attn", is_next)
        else:
            _gated_attention(tensors, config, f"{layer}.self_attn")
        if "num_experts" in config:
            _qwen_experts(
                tensors,
                config,
                f"{layer}.mlp",
                config.get("stacked_experts", not (is_next or tensors.method)),
            )
        else:
            _mlp(tensors, config, f"{layer}.mlp", config["intermediate_size"], gate_gain=1.0)


def _gated_attention(tensors, config, module):
    _attention(tensors, config | {"attention_bias": False}, module)
    size = config["head_dim"]
    tensors.linear(f"{module}.q_proj", 2 * size * config["num_attention_heads"], config["hidden_size"])
    tensors.normal(f"{module}.q_norm.weight", (size,), 0.3)
    tensors.normal(f"{module}.k_norm.weight", (size,), 0.3)


def _delta_net(tensors, config, module, is_next):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    width = heads * config["linear_value_head_dim"]
    channels = width + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    inputs = {"qkv": channels, "z": width, "b": heads, "a": heads}
    for name, rows in ({"qkvz": channels + width, "ba": 2 * heads} if is_next else inputs).items():
        tensors.linear(f"{module}.in_proj_{name}", rows, hidden)
    tensors.normal(f"{module}.conv1d.weight", (channels, 1, 4), 0.4)
    tensors.normal(f"{module}.A_log", (heads,), 1.0, mean=-0.5, dtype=torch.float32)
    tensors.normal(f"{module}.dt_bias", (heads,), 1.0, mean=-2.5)
    tensors.norm(f"{module}.norm", config["linear_value_head_dim"])
    tensors.linear(f"{module}.out_proj", hidden, width)


def _qwen_experts(tensors, config, module, stacked):
    hidden, experts, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    tensors.matrix(f"{module}.gate.weight", (experts, hidden))
    tensors.matrix(f"{module}.shared_expert_gate.weight", (1, hidden))
    _mlp(tensors, config, f"{module}.shared_expert", config["shared_expert_intermediate_size"], gate_gain=1.0)
    if stacked:
        tensors.matrix(f"{module}.experts.gate_up_proj", (experts, 2 * width, hidden))
        tensors.matrix(f"{module}.experts.down_proj", (experts, hidden, width))
    for expert in range(0 if stacked else experts):
        _mlp(tensors, config, f"{module}.experts.{expert}", width, gate_gain=1.0)
