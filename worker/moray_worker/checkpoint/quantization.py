"""What a checkpoint says about which of its matrices are quantised, and how."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from moray_worker.checkpoint.config import Config
from moray_worker.errors import StartupError

# The values of --quantization, vLLM's among them, and the method that each stands for.
_FLAG_METHODS = {"mxfp4": "mxfp4", "nvfp4": "nvfp4", "modelopt": "nvfp4", "modelopt_fp4": "nvfp4"}


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    """`mxfp4`, `nvfp4`, or None for plain weights."""
    excluded: tuple[str, ...] = ()
    """Patterns for the modules that stay plain; one covers everything below what it matches."""
    kv_cache: str | None = None
    """`fp8` if the publisher calibrated the model for an FP8 KV cache."""

    def method_of(self, module: str) -> str | None:
        parts = module.split(".")
        for length in range(1, len(parts) + 1):
            parent = ".".join(parts[:length])
            if parent in self.excluded or any(fnmatchcase(parent, each) for each in self._wildcards):
                return None
        return self.method

    def check_flag(self, flag: str | None) -> None:
        """Refuse a --quantization that is not the checkpoint's own."""
        if flag in (None, "auto"):
            return
        if flag not in _FLAG_METHODS:
            raise StartupError(f"--quantization must be one of {', '.join(_FLAG_METHODS)}, not {flag}")
        if _FLAG_METHODS[flag] != self.method:
            raise StartupError(
                f"--quantization {flag} does not match the checkpoint, which is "
                f"{self.method or 'not quantised'}; leave the flag out"
            )

    @cached_property
    def _wildcards(self) -> list[str]:
        return [pattern for pattern in self.excluded if "*" in pattern]


def read_quantization(config: Config, modelopt_file: Config) -> Quantization:
    """Read config.json's `quantization_config` and ModelOpt's hf_quant_config.json."""
    inline = config.section("quantization_config")
    method = inline.choice("quant_method", ("mxfp4", "modelopt")) if inline.fields else None
    if method == "mxfp4":
        if modelopt_file.fields:
            raise StartupError(f"config.json says mxfp4, which {modelopt_file.origin} contradicts")
        return Quantization("mxfp4", _patterns(inline, "modules_to_not_convert"))
    if modelopt_file.fields:
        return _read_modelopt(modelopt_file.section("quantization"))
    return _read_modelopt(inline) if method else Quantization()


def _read_modelopt(section: Config) -> Quantization:
    section.choice("quant_algo", ("NVFP4",))
    section.expect(group_size=16, kv_cache_quant_algo="FP8")
    excluded = _patterns(section, "exclude_modules") + _patterns(section, "ignore")
    return Quantization("nvfp4", excluded, "fp8" if section.get("kv_cache_quant_algo") else None)


def _patterns(section: Config, name: str) -> tuple[str, ...]:
    patterns = section.get(name, [])
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise section.refusal(name, "must list module names")
    return tuple(patterns)
