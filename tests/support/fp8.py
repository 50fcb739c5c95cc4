"""FP8 checkpoints as ModelOpt and compressed-tensors write them, sharing no code with the product."""

import json
import shutil

import torch

from tests.support.checkpoints import write_tensors
from tests.support.fp4 import read_tensors

BLOCK = 64
_MODELOPT_ALGORITHMS = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}


def quantize_fp8(folder, producer, strategy, *, kv_scales=None):
    """Quantise a plain checkpoint's projections in place. Returns a copy with the dequantised weights."""
    plain_folder = shutil.copytree(folder, folder.with_name(f"{folder.name}-dequantized"))
    stored, plain = {}, {}
    for name, tensor in read_tensors(folder).items():
        if not name.endswith(("_proj.weight", "put_linear.weight")):
            stored[name] = plain[name] = tensor.clone()
            continue
        scales = _scales(tensor.float(), strategy)
        if producer == "compressed-tensors":
            scales = scales.bfloat16()  # It keeps them in the model's type.
        spread = _spread(scales.float(), tensor.shape, strategy)
        stored[name] = (tensor / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        plain[name] = stored[name].float() * spread
        stored[f"{name}_scale"] = _as_written(scales, producer, strategy)
        module = name.removesuffix(".weight")
        stored[f"{module}.input_scale"] = torch.tensor(0.01)
        if kv_scales and module.endswith(("k_proj", "v_proj")):
            letter, owner = module[-6], module if producer == "modelopt" else module.rpartition(".")[0]
            stored[f"{owner}.{letter}_scale"] = torch.tensor(kv_scales[letter])
    write_tensors(folder, stored)
    write_tensors(plain_folder, plain)
    _declare(folder, producer, strategy, bool(kv_scales))
    return plain_folder


def _scales(weight, strategy):
    if strategy != "block":
        return weight.abs().amax(-1 if strategy == "channel" else (-2, -1), keepdim=True) / 448
    tiles = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)
    return tiles[0] / 448


def _spread(scales, shape, strategy):
    if strategy != "block":
        return scales
    return scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)[..., : shape[-2], : shape[-1]]


def _as_written(scales, producer, strategy):
    if producer == "modelopt":
        return scales[:, None, :, None].contiguous() if strategy == "block" else scales.squeeze()
    return scales[..., 0] if strategy == "tensor" else scales


def _declare(folder, producer, strategy, kv_cache):
    if producer == "modelopt":
        section = {"quant_algo": _MODELOPT_ALGORITHMS[strategy], "exclude_modules": ["lm_head"]}
        section |= {"group_size": BLOCK} if strategy == "block" else {}
        section["kv_cache_quant_algo"] = "FP8" if kv_cache else None
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
        return
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}
    weights["block_structure"] = [BLOCK, BLOCK] if strategy == "block" else None
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear", "re:.*block_sparse_moe"], "weights": weights}},
        "ignore": ["re:.*lm_head"],
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"} if kv_cache else None,
    }
    (folder / "config.json").write_text(json.dumps(config))
