"""llama.cpp's block types, unpacked exactly into Moray's two integer formats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moray_kernels import WeightFormat, Weights
from moray_worker.checkpoint.cuts import Cut, Encoding, Storage
from moray_worker.checkpoint.source import Read, Records
from moray_worker.contract.errors import StartupError
from moray_worker.describe.gguf.header import TENSOR_TYPES

# Codes, scales and offsets, with the blocks of a row in the dimension after the row's.
_Unpacked = tuple[Tensor, Tensor, Tensor | None]


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].contiguous().view(torch.float16)


def _nibbles(packed: Tensor, run: int) -> Tensor:
    """Each `run` of bytes holds that many codes in its low nibbles, and as many more in its high ones."""
    runs = packed.unflatten(-1, (-1, run))
    return torch.cat((runs & 15, runs >> 4), dim=-1).flatten(-2)


def _bit_fields(packed: Tensor, bits: int) -> Tensor:
    """The same for runs of 32 bytes that are cut into fields of `bits`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(-1, (-1, 1, 32)) >> shifts & (1 << bits) - 1).flatten(-3)


def _k_scales(blocks: Tensor, centre: int) -> tuple[Tensor, Tensor]:
    """Twelve bytes hold a 6-bit scale and a 6-bit minimum for each 32 weights."""
    first, second, rest = blocks[..., 4:16].split(4, dim=-1)
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), dim=-1) * _half(blocks, 0).float()
    minimums = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), dim=-1) * _half(blocks, 2).float()
    return scales, centre * scales - minimums


def _q4_0(blocks: Tensor) -> _Unpacked:
    return _nibbles(blocks[..., 2:], 16), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> _Unpacked:
    scales = _half(blocks, 0).float()
    return _nibbles(blocks[..., 4:], 16), scales, 8 * scales + _half(blocks, 2)


def _q5_codes(packed: Tensor) -> Tensor:
    """Centred. Four bytes hold the fifth bits, in order, and sixteen more the nibbles."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    fifth_bits = (packed[..., :4, None] >> shifts & 1).flatten(-2)
    return (_nibbles(packed[..., 4:], 16) | fifth_bits << 4).view(torch.int8) - 16


def _q5_0(blocks: Tensor) -> _Unpacked:
    return _q5_codes(blocks[..., 2:]), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> _Unpacked:
    scales = _half(blocks, 0).float()
    return _q5_codes(blocks[..., 4:]), scales, 16 * scales + _half(blocks, 2)


def _q8_0(blocks: Tensor) -> _Unpacked:
    return blocks[..., 2:].view(torch.int8), _half(blocks, 0), None


def _q4_k(blocks: Tensor) -> _Unpacked:
    return _nibbles(blocks[..., 16:], 32), *_k_scales(blocks, 8)


def _q5_k(blocks: Tensor) -> _Unpacked:
    codes = _nibbles(blocks[..., 48:], 32) | _bit_fields(blocks[..., 16:48], 1) << 4
    return codes.view(torch.int8) - 16, *_k_scales(blocks, 16)


def _q6_k(blocks: Tensor) -> _Unpacked:
    codes = _nibbles(blocks[..., :128], 64) | _bit_fields(blocks[..., 128:192], 2) << 4
    scales = blocks[..., 192:208].view(torch.int8) * _half(blocks, 208).float()
    return codes.view(torch.int8) - 32, scales, None


class _BlockType(NamedTuple):
    storage: Storage
    unpack: Callable[[Tensor], _Unpacked]
    dummy_halves: dict[int, float]
    """The float16 fields, by position, with which random codes give weights of mean 0 and size 1."""


_INT4, _INT8 = WeightFormat.INT4, WeightFormat.INT8
_BLOCK_TYPES = {
    "Q4_0": _BlockType(Storage(_INT4, 32), _q4_0, {0: 1 / 4.64}),
    "Q4_1": _BlockType(Storage(_INT4, 32, offsets=True), _q4_1, {0: 1 / 4.61, 2: -7.5 / 4.61}),
    "Q5_0": _BlockType(Storage(_INT8, 32), _q5_0, {0: 1 / 9.25}),
    "Q5_1": _BlockType(Storage(_INT8, 32, offsets=True), _q5_1, {0: 1 / 9.23, 2: -15.5 / 9.23}),
    "Q8_0": _BlockType(Storage(_INT8, 32), _q8_0, {0: 1 / 74}),
    "Q4_K": _BlockType(Storage(_INT4, 32, offsets=True), _q4_k, {0: 1 / 258, 2: 7.5 / 258}),
    "Q5_K": _BlockType(Storage(_INT8, 32, offsets=True), _q5_k, {0: 1 / 527, 2: 15.5 / 527}),
    "Q6_K": _BlockType(Storage(_INT8, 16), _q6_k, {208: 1 / 1367}),
}


@dataclass(frozen=True)
class GgufBlocks(Encoding):
    """A rank reads the blocks that its columns touch, so a cut may fall inside a block of 256."""

    type_name: str

    @property
    def storage(self) -> Storage:
        return _BLOCK_TYPES[self.type_name].storage

    def reads(self, cut: Cut) -> dict[str, Read]:
        _, size, nbytes = TENSOR_TYPES[self.type_name]
        rows, depth = cut.shape
        if depth % size:
            raise StartupError(f"the {depth} columns of {cut.linear.weight} do not fill blocks of {size}")
        halves = _BLOCK_TYPES[self.type_name].dummy_halves
        dummy = Records(tuple((start, value * cut.dummy_std) for start, value in halves.items()))
        index = cut.rows, cut.column_groups(size)
        return {"blocks": cut.read("", (rows, depth // size, nbytes), torch.uint8, index, dummy)}

    def weights(self, cut: Cut, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Weights:
        storage, unpack, _ = _BLOCK_TYPES[self.type_name]
        codes, scales, offsets = unpack(tensors["blocks"])
        skipped = cut.columns.start % TENSOR_TYPES[self.type_name].block_values

        def own_columns(tensor: Tensor, each: int) -> Tensor:
            return tensor.flatten(-2).narrow(-1, skipped // each, len(cut.columns) // each).contiguous()

        def scaled(tensor: Tensor) -> Tensor:
            tensor = own_columns(tensor, storage.block)
            return tensor if cut.linear.multiplier == 1 else tensor.float() * cut.linear.multiplier

        codes = own_columns(codes, 1)
        if storage.format is _INT4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        offsets = None if offsets is None else scaled(offsets)
        return Weights(storage.format, codes, scaled(scales), offsets=offsets)
