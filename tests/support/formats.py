"""Matrices as each exporter stores them, sharing no code with the product.

A writer takes a module's name and weight, and returns its stored tensors and what they dequantise to.
"""

import json
import shutil

import torch

from tests.support.checkpoints import write_tensors
from tests.support.fp4 import dequantize, quantize_nvfp4, read_tensors


def quantize(folder, writer_of, quantization_config):
    """Quantise, in place, the matrices that have a writer. Returns a copy with the dequantised weights."""
    plain_folder = shutil.copytree(folder, folder.with_name(f"{folder.name}-dequantized"))
    stored, plain = {}, {}
    for name, tensor in read_tensors(folder).items():
        module = name.removesuffix(".weight")
        is_projection = tensor.dim() == 2 and ("_proj" in name or module == "lm_head") and "mtp" not in name
        writer = writer_of(module) if is_projection else None
        tensors, plain[name] = writer(module, tensor.float()) if writer else ({name: tensor}, tensor)
        stored |= {key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()}
    write_tensors(plain_folder, plain)
    write_tensors(folder, stored)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return plain_folder


def fp8(module, weight, tile=None, suffix="weight_scale"):
    rows, columns = tile or weight.shape
    scales = (
        torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    ).bfloat16()
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {f"{module}.weight": codes, f"{module}.{suffix}": scales}, codes.float() * spread


def modelopt_nvfp4(module, weight):
    tensors = quantize_nvfp4(f"{module}.weight", weight)
    return tensors, dequantize(tensors)[f"{module}.weight"]


def compressed_nvfp4(module, weight):
    tensors, plain = modelopt_nvfp4(module, weight)
    stored = {
        "weight_packed": tensors[f"{module}.weight"],
        "weight_scale": tensors[f"{module}.weight_scale"],
        "weight_global_scale": 1 / tensors[f"{module}.weight_scale_2"][None],
        "input_global_scale": torch.ones(1),
    }
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}, plain


def integers(module, weight, packing, bits=4, group=32, symmetric=True):
    group, top = group if group > 0 else weight.shape[1], 2**bits - 1
    groups = weight.unflatten(1, (-1, group))
    scales = (2 * groups.abs().amax(-1) / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-3, 4, scales.shape, generator=torch.Generator().manual_seed(0))
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    plain, codes = ((codes - zeros[..., None]) * scales[..., None]).flatten(1), codes.flatten(1).long()
    if packing == "compressed-tensors":
        stored = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(weight.shape)
        stored |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    elif packing == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {
            "qweight": _words(codes.T, 4, order),
            "qzeros": _words(zeros.T, 4, order),
            "scales": scales.T,
        }
    else:
        stored = {"qweight": _words(codes, bits).T, "scales": scales.T}
        stored["qzeros"] = _words(zeros.T - int(packing == "gptq"), bits)
        stored["g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // group
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}, plain


def _words(values, bits, order=slice(None)):
    fields = torch.nn.functional.pad(values, (0, -values.shape[1] % (32 // bits))).unflatten(
        1, (-1, 32 // bits)
    )
    return (fields[..., order] << torch.arange(0, 32, bits)).sum(-1).int()
