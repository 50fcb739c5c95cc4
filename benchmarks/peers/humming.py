"""Humming: both products of a layer's experts, without routing or the activation between them."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moray.bench.kernels.inputs import normal, random_fp4
from moray.bench.kernels.shapes import ExpertShape
from moray_kernels import WeightFormat

_SCALES = {
    WeightFormat.MXFP4: {"scale_dtype": "float8e8m0"},
    WeightFormat.NVFP4: {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


class Humming:
    """Its weights are random and its own, so its results are not checked."""

    def __init__(self, shape: ExpertShape, weight_format: WeightFormat, device: torch.device) -> None:
        self._shape, self._format, self._device = shape, weight_format, device
        self._up = self._layer(shape.width * (1 + shape.gated), shape.hidden)
        self._down = self._layer(shape.hidden, shape.width)

    def _layer(self, rows: int, depth: int) -> Any:
        from humming.layer import HummingLayer

        experts, has_bias = self._shape.experts, self._format is WeightFormat.MXFP4
        weights = random_fp4(self._format, experts, rows, depth, bias=has_bias, device=self._device)
        assert weights.scales is not None
        with self._device:  # it makes its tensors on the default device
            layer = HummingLayer(
                rows,
                depth,
                {"dtype": "float4e2m1", "group_size": self._format.block, **_SCALES[self._format]},
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                has_bias=has_bias,
                torch_dtype=torch.bfloat16,
            )
            layer.weight.copy_(weights.values.view(torch.int32))
            layer.weight_scale.view(torch.uint8).copy_(weights.scales)
            if has_bias:
                layer.bias.copy_(weights.bias)
            else:
                layer.weight_scale_2.fill_(depth**-0.5 / 300)
            layer.transform()
        return layer

    def products(self, chosen: Tensor) -> Callable[[], object]:
        x = normal(len(chosen), self._shape.hidden, device=self._device)
        hidden = normal(chosen.numel(), self._shape.width, device=self._device)
        up, down = self._product(self._up, x, chosen), self._product(self._down, hidden, chosen)
        return lambda: (up(), down())

    def _product(self, layer: Any, x: Tensor, chosen: Tensor) -> Callable[[], Tensor]:
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        tuning = get_heuristics_config(layer.humming_config, shape_m=chosen.numel(), gemm_type="indexed")
        block = tuning["block_shape"][0]
        *_, order, owners, padded = generate_moe_tensors(chosen, self._shape.experts, "indexed", block)
        return functools.partial(
            layer,
            x,
            sorted_ids=order,
            expert_ids=owners,
            num_tokens_padded=padded,
            top_k=chosen.numel() // len(x),
            tuning_config=json.dumps(tuning),
            compute_config=json.dumps({"gemm_type": "indexed"}),
        )
