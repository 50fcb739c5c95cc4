"""MXFP4 and NVFP4 as their specifications give them, sharing no code with the product."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _encode(values):
    midpoints = (E2M1[:7] + E2M1[1:8]) / 2
    codes = (torch.bucketize(values.abs(), midpoints) + 8 * (values < 0)).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _decode(packed):
    return E2M1[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()]


def quantize_mxfp4(name, weight):
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil().clamp(-126, 127)
    return {
        f"{name}_blocks": _encode(blocks / exponents.exp2()[..., None]),
        f"{name}_scales": (exponents + 127).to(torch.uint8),
    }


def quantize_nvfp4(name, weight):
    blocks = weight.float().unflatten(-1, (-1, 16))
    global_scale = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / 6 / global_scale).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    return {
        name: _encode(blocks / (scales.float() * global_scale)[..., None]).flatten(-2),
        f"{name}_scale": scales,
        f"{name}_scale_2": global_scale,
        f"{name.removesuffix('weight')}input_scale": torch.tensor(1.0),
    }


def dequantize(tensors):
    """A checkpoint's tensors in float32, with each quantised matrix as one [..., out, in] tensor."""
    plain = {}
    for name, tensor in tensors.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            scales = (tensors[f"{stem}_scales"].float() - 127).exp2()
            plain[stem] = (_decode(tensor) * scales[..., None]).flatten(-2)
        elif f"{name}_scale" in tensors:
            scales = tensors[f"{name}_scale"].float().repeat_interleave(16, dim=-1)
            plain[name] = _decode(tensor) * scales * tensors[f"{name}_scale_2"]
        elif not name.endswith(("_scales", "_scale", "_scale_2")):
            plain[name] = tensor.float()
    return plain


def declare_quantization(folder, method, excluded):
    """Say in `folder`, as that method's publishers do, that all but the `excluded` modules are quantised."""
    if method == "mxfp4":
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": excluded}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    else:
        section = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": excluded}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}, indent=2))


def quantize_llama(source, destination, method):
    """Copy a Llama folder, with every matrix inside its layers in `mxfp4` or `nvfp4`."""
    destination = Path(destination)
    destination.mkdir(parents=True, exist_ok=True)
    for file in Path(source).iterdir():
        if file.is_file() and ".safetensors" not in file.name:
            shutil.copyfile(file, destination / file.name)
    quantize = {"mxfp4": quantize_mxfp4, "nvfp4": quantize_nvfp4}[method]
    tensors = {}
    for name, tensor in read_tensors(source).items():
        tensors |= quantize(name, tensor) if name.endswith("_proj.weight") else {name: tensor}
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    declare_quantization(destination, method, ["lm_head", "model.embed_tokens"])
    return destination
