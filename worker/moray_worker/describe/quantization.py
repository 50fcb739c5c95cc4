"""What a checkpoint says about which of its matrices are quantised, and how."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from moray_worker.contract.errors import StartupError
from moray_worker.describe.config import Config
from moray_worker.describe.gguf.files import Gguf
from moray_worker.describe.gguf.names import gguf_name
from moray_worker.describe.spec import ModelSpec


class Fp8Tiles(NamedTuple):
    """The rows and columns that share one scale. None is all of them."""

    rows: int | None = None
    columns: int | None = None


Scheme = str | Fp8Tiles
"""`mxfp4`, `nvfp4`, a GGUF type such as `Q4_0`, or FP8."""

# The values of --quantization, vLLM's among them, and the methods that each stands for.
_FLAG_METHODS = {
    "mxfp4": ("mxfp4",),
    "nvfp4": ("nvfp4",),
    "modelopt": ("nvfp4", "fp8"),
    "modelopt_fp4": ("nvfp4",),
    "fp8": ("fp8",),
    "compressed-tensors": ("fp8",),
    "gguf": ("gguf",),
}
_GGUF_FLAGS = ("q4_0", "q4_k", "q8_0")
_MODELOPT_ALGORITHMS = ("NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    """`mxfp4`, `nvfp4`, `fp8`, `gguf`, or None for plain weights."""
    targets: tuple[tuple[str, Scheme], ...] = ()
    """Patterns for the modules that are quantised, each with its scheme. The first match counts."""
    excluded: tuple[str, ...] = ()
    """Patterns for the modules that stay plain; one covers everything below what it matches."""
    kv_cache: str | None = None
    """`fp8` if the publisher calibrated the model for an FP8 KV cache."""
    gguf_types: Mapping[str, str] = field(default_factory=dict)
    """The type of each quantised tensor, by its name in the file."""

    def scheme_of(self, module: str, *, stacked: bool = False) -> Scheme | None:
        """`stacked` says that the module is all of a layer's experts in one tensor."""
        if self.gguf_types:
            return self.gguf_types.get(gguf_name(f"{module}.weight"))
        parts = module.split(".")
        for length in range(1, len(parts) + 1):
            parent = ".".join(parts[:length])
            if parent in self.excluded or any(_matches(each, parent) for each in self._wildcards):
                return None
        for target, scheme in self.targets:
            # compressed-tensors also names modules by their class.
            is_its_class = "Experts" in target if stacked else target == "Linear"
            if is_its_class or _matches(target, module):
                return scheme
        return None

    def under_flag(self, flag: str | None, spec: ModelSpec, *, dummy: bool) -> "Quantization":
        """Refuse a --quantization that is not the checkpoint's own, unless dummy weights can take it."""
        if flag is None or flag == "auto":
            return self
        if flag not in (known := (*_FLAG_METHODS, *_GGUF_FLAGS)):
            raise StartupError(f"--quantization must be one of {', '.join(known)}, not {flag}")
        schemes = {*self.gguf_types.values(), *(scheme for _, scheme in self.targets)}
        if self.method in _FLAG_METHODS.get(flag, ()) or flag.upper() in schemes:
            return self
        can_be_made = self.method is None and flag in (*_GGUF_FLAGS, "fp8")
        if can_be_made and dummy:
            return _for_dummy_weights(flag, spec)
        advice = ", or add --load-format dummy" if can_be_made else ""
        raise StartupError(
            f"--quantization {flag} does not match the checkpoint, "
            f"which is {self.method or 'not quantised'}; leave the flag out{advice}"
        )

    @cached_property
    def _wildcards(self) -> list[str]:
        return [pattern for pattern in self.excluded if "*" in pattern or pattern.startswith("re:")]


def _matches(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    return fnmatchcase(module, pattern)


def _for_dummy_weights(flag: str, spec: ModelSpec) -> Quantization:
    """The mix that the usual quantiser makes: ModelOpt leaves the head plain, and llama.cpp keeps it wide."""
    head = (spec.embedding if spec.tied else spec.head).weight.removesuffix(".weight")
    if flag == "fp8":
        return Quantization("fp8", (("*", Fp8Tiles()),), (head,))
    head_type = "Q8_0" if flag == "q8_0" or spec.hidden_size % 256 else "Q6_K"
    return Quantization("gguf", ((head, head_type), ("*", flag.upper())))


def gguf_quantization(gguf: Gguf) -> Quantization:
    types = {name: each.type.name for name, each in gguf.tensors.items() if each.type.block_values > 1}
    return Quantization("gguf", gguf_types=types)


def read_quantization(config: Config, modelopt_file: Config) -> Quantization:
    """Read config.json's `quantization_config` and ModelOpt's hf_quant_config.json."""
    inline = config.section("quantization_config")
    method = (
        inline.choice("quant_method", ("mxfp4", "modelopt", "compressed-tensors")) if inline.fields else None
    )
    if modelopt_file.fields:
        if method not in (None, "modelopt"):
            raise StartupError(f"config.json says {method}, which {modelopt_file.origin} contradicts")
        return _read_modelopt(modelopt_file.section("quantization"))
    if method == "mxfp4":
        return Quantization("mxfp4", (("*", "mxfp4"),), _patterns(inline, "modules_to_not_convert"))
    if method == "compressed-tensors":
        return _read_compressed_tensors(inline)
    return _read_modelopt(inline) if method else Quantization()


def _read_modelopt(section: Config) -> Quantization:
    algorithm = section.choice("quant_algo", _MODELOPT_ALGORITHMS)
    section.expect(kv_cache_quant_algo="FP8")
    excluded = _patterns(section, "exclude_modules") + _patterns(section, "ignore")
    kv_cache = "fp8" if section.get("kv_cache_quant_algo") else _kv_cache_scheme(section)
    if algorithm == "NVFP4":
        section.expect(group_size=16)
        return Quantization("nvfp4", (("*", "nvfp4"),), excluded, kv_cache)
    tiles = Fp8Tiles() if algorithm == "FP8" else Fp8Tiles(rows=1)
    if algorithm == "FP8_PB_WO":
        size = _tile_width(section, "group_size", section.count("group_size", 128))
        tiles = Fp8Tiles(size, size)
    return Quantization("fp8", (("*", tiles),), excluded, kv_cache)


def _read_compressed_tensors(section: Config) -> Quantization:
    section.choice("format", ("float-quantized", "naive-quantized"))
    section.expect(sparsity_config={}, transform_config={})
    groups, targets = section.section("config_groups"), []
    for group in map(groups.section, groups.fields):
        tiles = _fp8_tiles(group.section("weights"))
        targets += [(target, tiles) for target in _patterns(group, "targets")]
    # A module's own name counts before a regular expression, and that before its class.
    targets.sort(key=lambda each: 1 if each[0].startswith("re:") else 2 if each[0][:1].isupper() else 0)
    return Quantization("fp8", tuple(targets), _patterns(section, "ignore"), _kv_cache_scheme(section))


def _fp8_tiles(weights: Config) -> Fp8Tiles:
    weights.choice("type", ("float",))
    weights.expect(num_bits=8, symmetric=True, dynamic=False, actorder=None)
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
    if strategy == "group":
        return Fp8Tiles(1, _tile_width(weights, "group_size", weights.count("group_size")))
    if strategy == "block":
        rows, columns = (max(int(size), 1) for size in weights.numbers("block_structure", 2))
        return Fp8Tiles(rows, _tile_width(weights, "block_structure", columns))
    return Fp8Tiles(rows=1 if strategy == "channel" else None)


def _tile_width(section: Config, name: str, columns: int) -> int:
    if columns % 32:
        raise section.refusal(name, "must span a multiple of 32 columns")
    return columns


def _kv_cache_scheme(section: Config) -> str | None:
    if section.get("kv_cache_scheme") == "FP8":
        return "fp8"
    scheme = section.section("kv_cache_scheme")
    scheme.expect(num_bits=8, type="float")
    return "fp8" if scheme.fields else None


def _patterns(section: Config, name: str) -> tuple[str, ...]:
    patterns = section.get(name, [])
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise section.refusal(name, "must list module names")
    for pattern in patterns:
        try:
            _matches(pattern, "")
        except re.error:
            raise section.refusal(name, "must hold valid regular expressions") from None
    return tuple(patterns)
