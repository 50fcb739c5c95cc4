"""What every operation must make of a batch: lengths on the device, empty rows, and padding."""

import dataclasses

import pytest
import torch

from moray_kernels import Attention, AttentionShape, Batch, MambaShape, Rope
from tests.kernels.inputs import (
    CPU,
    GPU,
    assert_close,
    kernels,
    poisoned_cache,
    random_mamba,
    reference,
    tokens_in,
    with_empty_rows,
    with_padding,
)

BACKENDS = [
    pytest.param(lambda: reference(CPU, dtype=torch.bfloat16), id="reference"),
    pytest.param(lambda: kernels(ssu_algorithm="deferred"), id="cuda", marks=pytest.mark.gpu),
    pytest.param(lambda: kernels(portable=True), id="portable", marks=pytest.mark.gpu),
]
SHAPES = {
    "pages": AttentionShape(heads=6, kv_heads=2, head_size=128, scale=0.1),
    "ring": AttentionShape(heads=6, kv_heads=2, head_size=64, scale=0.1, window=21),
    "state": MambaShape(heads=4, head_size=64, groups=2, state_size=128),
}
STEPS = [
    ([], [(1, 0, 70), (2, 0, 3)]),
    ([(2, 3)], [(3, 0, 1), (1, 70, 30)]),
    ([(1, 100), (3, 1)], [(2, 4, 2)]),
    ([(2, 6), (3, 2)], [(1, 101, 5)]),
]


def integers(operations, values):
    return torch.tensor(values, dtype=torch.int32, device=operations.device)


def page_table(operations):
    return integers(operations, [[0] * 7, *(range(7 * slot + 1, 7 * slot + 8) for slot in range(3))])


def layer_of(operations, shape):
    """The widths of its inputs, and the call."""
    device = operations.device
    if isinstance(shape, AttentionShape):
        layer = Attention(shape, Rope(torch.rand(shape.head_size // 2, device=device)))
        widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        return widths, lambda q, k, v, cache, batch: operations.attention(
            q, k.clone(), v, layer, cache, batch
        )
    layer = random_mamba(shape, device)
    return [shape.conv_channels, shape.heads], lambda xbc, dt, cache, batch: operations.ssm(
        operations.convolve(xbc, layer, cache, batch), dt, layer, cache, batch
    )


def random_inputs(operations, tokens, widths):
    return [torch.randn(tokens, width, dtype=torch.bfloat16, device=operations.device) for width in widths]


@pytest.mark.gpu
def test_words_go_up_and_come_down_in_the_order_of_the_current_stream():
    operations, words = kernels(), torch.arange(70_001, dtype=torch.int32).pin_memory()
    on_card, back = torch.zeros_like(words, device=GPU), torch.zeros_like(words).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        on_card.fill_(5)
        operations.transfer(words[1:], on_card[:-1])
        operations.transfer(on_card.mul_(2), back)
    torch.cuda.synchronize()
    assert back.tolist() == [*range(2, 140_001, 2), 10]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_begins_where_each_slot_stands(backend):
    operations = backend()
    batch = Batch.from_rows([(3, -1), (1, -1), (4, -1)], [(2, 10, 2)], page_table(operations))
    batch = with_empty_rows(batch, 2, 1)
    token_ids = integers(operations, [-1, 8, -1, 5, 6, 0])
    last_tokens, lengths = (
        integers(operations, [9, 11, 22, 33, -1, 55]),
        integers(operations, [0, 1, 2, 3, 4, 5]),
    )
    operations.begin_step(token_ids, batch, last_tokens, lengths)
    assert token_ids.tolist() == [33, 8, 0, 5, 6, 0]
    assert batch.positions.tolist() == [3, 1, 4, 0, 0]
    assert lengths.tolist() == [0, 2, 12, 4, 5, 5]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_empty_rows_and_padding_change_no_result_and_no_other_slot(backend, shape):
    operations = backend()
    widths, run = layer_of(operations, shape)
    tight, roomy = (poisoned_cache(shape, operations, 23) for _ in range(2))
    for step in STEPS:
        batch = Batch.from_rows(*step, page_table(operations))
        inputs = random_inputs(operations, tokens_in(batch), widths)
        padded = run(*(with_padding(x, 19) for x in inputs), roomy, with_empty_rows(batch, 13, 5))
        assert_close(padded[: tokens_in(batch)], run(*inputs, tight, batch))
    unowned = slice(22 if shape == SHAPES["pages"] else 4, None)
    assert all((tensor[unowned].view(torch.uint8) == 255).all() for tensor in roomy.values())


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_wide_decode_rows_are_short_prefills(shape):
    operations = reference(CPU, dtype=torch.bfloat16)
    widths, run = layer_of(operations, shape)
    table, cache = page_table(operations), poisoned_cache(shape, operations, 23)
    run(*random_inputs(operations, 73, widths), cache, Batch.from_rows(*STEPS[0], table))
    inputs, other = random_inputs(operations, 6, widths), {name: each.clone() for name, each in cache.items()}
    wide = dataclasses.replace(Batch.from_rows([(2, 3), (1, 70)], [], table), width=3)
    assert torch.equal(
        run(*inputs, cache, wide), run(*inputs, other, Batch.from_rows([], [(2, 3, 3), (1, 70, 3)], table))
    )


@pytest.mark.gpu
def test_put_writes_whole_rows_single_places_and_vectors():
    slots, columns = (torch.randperm(300, dtype=torch.int32, device=GPU)[:200] for _ in range(2))
    for shape, each, places in (((300,), 1, None), ((300, 6), 6, None), ((300, 300), 1, columns)):
        values = torch.randint(1, 99, (200 * each,), dtype=torch.int32, device=GPU)
        actual, expected = (slots.new_zeros(shape) for _ in range(2))
        kernels().put(actual, slots, values, places)
        reference().put(expected, slots, values, places)
        assert torch.equal(actual, expected) and actual.count_nonzero() == len(values)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [0, 1, 64, 200])
def test_take_reads_rows_of_any_type_and_width(count):
    rows = torch.randint(300, (count, 2), dtype=torch.int32, device=GPU)
    for shape, dtype in (((300,), torch.int32), ((300, 2688), torch.bfloat16), ((300, 6), torch.uint8)):
        table = torch.randint(256, shape, device=GPU).to(dtype)
        for own in (rows[:, 0], rows[:, 0].contiguous()):
            assert torch.equal(kernels().take(table, own), table[own])
