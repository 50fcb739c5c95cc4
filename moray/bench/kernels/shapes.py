"""The published models' layers, at one rank."""

from typing import NamedTuple

from moray_kernels import AttentionShape, DeltaNetShape, MambaShape


class ExpertShape(NamedTuple):
    experts: int
    top_k: int
    shared: int
    hidden: int
    width: int
    gated: bool = False


EXPERT_SHAPES = {
    "gpt-oss-20b": ExpertShape(experts=32, top_k=4, shared=0, hidden=2880, width=2880, gated=True),
    "gpt-oss-120b": ExpertShape(experts=128, top_k=4, shared=0, hidden=2880, width=2880, gated=True),
    "nemotron": ExpertShape(experts=128, top_k=6, shared=2, hidden=2688, width=1856),
    "qwen-35b": ExpertShape(experts=256, top_k=8, shared=1, hidden=2048, width=512, gated=True),
}

NEMOTRON_MAMBA = MambaShape(heads=64, head_size=64, groups=8, state_size=128)
FALCON_MAMBA = MambaShape(heads=24, head_size=128, groups=1, state_size=256)
MAMBA_SHAPES = {"nemotron": NEMOTRON_MAMBA, "falcon": FALCON_MAMBA}
DELTA_NET_SHAPES = {
    "qwen-35b": DeltaNetShape(heads=32, head_size=128, groups=16, state_size=128),
    "qwen-27b": DeltaNetShape(heads=48, head_size=128, groups=16, state_size=128),
}
RECURRENT_SHAPES: dict[str, MambaShape | DeltaNetShape] = {**MAMBA_SHAPES, **DELTA_NET_SHAPES}

NEMOTRON_ATTENTION = AttentionShape(heads=32, kv_heads=2, head_size=128, scale=128**-0.5)
FALCON_ATTENTION = AttentionShape(heads=12, kv_heads=2, head_size=128, scale=128**-0.5)
GPT_OSS_ATTENTION = AttentionShape(heads=64, kv_heads=8, head_size=64, scale=1 / 8)
QWEN_35B_ATTENTION = AttentionShape(heads=16, kv_heads=2, head_size=256, scale=1 / 16)
QWEN_27B_ATTENTION = AttentionShape(heads=24, kv_heads=4, head_size=256, scale=1 / 16)
