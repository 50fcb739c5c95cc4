"""Time the peers' kernels on the target models' shapes, and print one JSON line for each.

    python -m benchmarks.peers ceilings ssu scan marlin humming attention

Times are medians of CUDA-graph replays in microseconds, with L2 flushed before each replay.
It needs vllm 0.26.0 (marlin, scan), humming-kernels (humming) and FlashInfer (ssu, attention).
"""

# Every closure here is called before its loop moves on.
# ruff: noqa: B023

import importlib
import importlib.util
import json
import sys
import time
import traceback
import types
from pathlib import Path

import torch

from benchmarks.timing import microseconds, report

BF16 = torch.bfloat16
# heads, head_dim, d_state, groups, chunk
MAMBA = {"nemotron-3-nano": (64, 64, 128, 8, 128), "falcon-h1-7b": (24, 128, 256, 1, 256)}
# experts, top_k, hidden, first GEMM's width, second GEMM's depth, scale group, bias
MOE = {
    "gpt-oss-20b": (32, 4, 2880, 5760, 2880, 32, True),
    "gpt-oss-120b": (128, 4, 2880, 5760, 2880, 32, True),
    "nemotron-3-nano": (128, 6, 2688, 1856, 1856, 16, False),
}
MOE_TOKENS = (1, 8, 32, 128, 512, 8192)


def ceilings():
    source = torch.randn(1 << 29)
    target = torch.empty_like(source)
    a = torch.randn(8192, 8192, dtype=BF16)
    one = torch.ones(1)
    report(
        card=torch.cuda.get_device_name(),
        copy_TBps=round(2 * source.nbytes / microseconds(lambda: torch.neg(source, out=target)) / 1e6, 2),
        read_TBps=round(source.nbytes / microseconds(source.sum) / 1e6, 2),
        bf16_TFLOPs=round(2 * 8192**3 / microseconds(lambda: a @ a) / 1e6),
        empty_graph_us=microseconds(lambda: one.add_(1)),
    )


def ssu():
    from flashinfer.mamba import selective_state_update

    for model, (heads, dim, d_state, groups, _) in MAMBA.items():
        for dtype, rounding in ((torch.float32, False), (torch.float16, True)):
            for batch in (1, 64, 512):
                state = torch.randn(batch, heads, dim, d_state, dtype=dtype)
                x = torch.randn(batch, heads, dim, dtype=BF16)
                dt = torch.randn(batch, heads, 1, dtype=BF16).expand(-1, -1, dim)
                a = (-torch.rand(heads, 1, 1)).expand(-1, dim, d_state)
                b, c = torch.randn(2, batch, groups, d_state, dtype=BF16)
                d, dt_bias = torch.randn(2, heads, 1, dtype=BF16).expand(-1, -1, dim)
                options = {
                    "dt_bias": dt_bias,
                    "dt_softplus": True,
                    "state_batch_indices": torch.randperm(batch).int(),
                    "out": torch.empty_like(x),
                }
                if rounding:
                    options |= {"rand_seed": torch.tensor([7]), "philox_rounds": 5}
                row = {}
                for name in ("auto", "simple", "vertical", "horizontal"):
                    try:
                        row[name] = microseconds(
                            lambda: selective_state_update(
                                state, x, dt, a, b, c, d, algorithm=name, **options
                            )
                        )
                    except RuntimeError as refusal:
                        row[name] = str(refusal).partition("\n")[0][-44:]
                report(op="ssu", model=model, state=str(dtype), batch=batch, MB=2 * state.nbytes / 1e6, **row)


def vllm_folder():
    return Path(importlib.util.find_spec("vllm").origin).parent


def vllm_scan():
    """Import vLLM's Triton scan alone, without the server and its dependencies."""
    from unittest.mock import MagicMock

    import triton
    import triton.language as tl

    ops = "vllm.model_executor.layers.mamba.ops"
    package = types.ModuleType(ops)
    package.__path__ = [str(vllm_folder().joinpath(*ops.split(".")[1:]))]
    unused = ("", ".envs", ".logger", ".platforms", ".utils.platform_utils", ".v1.attention.backends.utils")
    stand_ins = {f"vllm{name}": MagicMock() for name in unused}
    stand_ins["vllm.platforms"].current_platform.is_xpu.return_value = False
    stand_ins["vllm.triton_utils"] = types.SimpleNamespace(triton=triton, tl=tl, HAS_TRITON=True)
    sys.modules.update(stand_ins | {ops: package})
    try:
        return importlib.import_module(f"{ops}.ssd_combined").mamba_chunk_scan_combined_varlen
    finally:
        for name in stand_ins:
            del sys.modules[name]


def scan():
    chunk_scan = vllm_scan()
    for model, (heads, dim, d_state, groups, chunk) in MAMBA.items():
        for sequences, length in ((1, 512), (8, 1024), (1, 8192)):
            tokens, chunks = sequences * length, length // chunk
            x = torch.randn(tokens, heads, dim, dtype=BF16)
            b, c = torch.randn(2, tokens, groups, d_state, dtype=BF16)
            arguments = (x, torch.randn(tokens, heads, dtype=BF16), -torch.rand(heads), b, c, chunk)
            options = {
                "cu_seqlens": torch.arange(0, tokens + 1, length).int(),
                "cu_chunk_seqlens": torch.arange(0, tokens + 1, chunk).int(),
                "last_chunk_indices": torch.arange(chunks - 1, sequences * chunks, chunks).int(),
                "seq_idx": torch.arange(sequences).repeat_interleave(chunks).int(),
                "out": torch.empty_like(x),
                "D": torch.randn(heads),
                "dt_bias": torch.randn(heads),
                "initial_states": torch.randn(sequences, heads, dim, d_state),
                "dt_softplus": True,
                "state_dtype": torch.float32,
            }
            moved = 2 * (x.nbytes + b.nbytes + options["initial_states"].nbytes)
            us = microseconds(lambda: chunk_scan(*arguments, **options))
            report(op="scan", model=model, sequences=sequences, length=length, MB=moved / 1e6, vllm_triton=us)


def routing(tokens, experts, top_k):
    torch.manual_seed(tokens)
    return torch.rand(tokens, experts).topk(top_k).indices.int()


def report_moe(model, tokens, chosen, **times):
    _, top_k, hidden, width, depth, group, _ = MOE[model]
    weights = hidden * (width + depth)
    moved = chosen.unique().numel() * weights * (0.5 + 1 / group)
    report(
        op="moe",
        model=model,
        tokens=tokens,
        MB=round(moved / 1e6, 1),
        GFLOP=round(2 * tokens * top_k * weights / 1e9, 1),
        **times,
    )


def round_up(value, step):
    return -(-value // step) * step


def marlin():
    """Both expert GEMMs, without routing or the activation between them."""
    torch.ops.load_library(vllm_folder() / "_moe_C_stable_libtorch.abi3.so")
    spec = importlib.util.spec_from_file_location("scalar_type", vllm_folder() / "scalar_type.py")
    sys.modules["scalar_type"] = scalar_type = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scalar_type)
    fp4, ops = scalar_type.scalar_types.float4_e2m1f.id, torch.ops._moe_C
    locks = torch.zeros(4 * torch.cuda.get_device_properties(0).multi_processor_count, dtype=torch.int32)

    for model, (experts, top_k, hidden, width, depth, group, has_bias) in MOE.items():
        if group == 32:  # the padding that vLLM gives gpt-oss
            hidden, depth = round_up(hidden, 256), round_up(depth, 128)
            width = 2 * depth
        scale_type = torch.float8_e8m0fnu if group == 32 else torch.float8_e4m3fn

        def weights(n, k):
            packed = torch.randint(-(2**31), 2**31 - 1, (experts, k // 16, 2 * n), dtype=torch.int32)
            scales = torch.randint(116, 122, (experts, k // group, n), dtype=torch.uint8).view(scale_type)
            bias = torch.randn(experts, n, dtype=BF16) if has_bias else None
            return packed, bias, scales, None, None if group == 32 else torch.full((experts,), 2.0**100)

        up, down = weights(width, hidden), weights(hidden, depth)
        for tokens in MOE_TOKENS:
            chosen, rows = routing(tokens, experts, top_k), tokens * top_k
            block = next((size for size in (8, 16, 32, 48) if rows / experts / size < 0.9), 64)
            order = torch.empty(rows + experts * (block - 1), dtype=torch.int32)
            owners = torch.empty(-(-len(order) // block), dtype=torch.int32)
            padded = torch.empty(1, dtype=torch.int32)
            ops.moe_align_block_size(chosen, experts, block, order, owners, padded, None)
            common = (None, None, None, locks, order, owners, padded, torch.rand(tokens, top_k), block)
            x, h = torch.randn(tokens, hidden, dtype=BF16), torch.randn(rows, depth, dtype=BF16)
            tail = (True, False, True, False, -1, -1, -1)

            def step():
                ops.moe_wna16_marlin_gemm(
                    x, None, *up, *common, top_k, False, fp4, tokens, width, hidden, *tail
                )
                ops.moe_wna16_marlin_gemm(h, None, *down, *common, 1, True, fp4, rows, hidden, depth, *tail)

            report_moe(model, tokens, chosen, marlin=microseconds(step))


def humming():
    """Both expert GEMMs, without routing or the activation between them."""
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    for model, (experts, top_k, hidden, width, depth, group, has_bias) in MOE.items():
        config = {"dtype": "float4e2m1", "group_size": group, "scale_dtype": "float8e8m0"}
        if group == 16:
            config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}

        def layer(n, k):
            made = HummingLayer(
                n,
                k,
                dict(config),
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                has_bias=has_bias,
                torch_dtype=BF16,
            )
            made.load_from_unquantized(torch.randn(experts, n, k, dtype=BF16) / 50)
            made.transform()
            return made

        up, down = layer(width, hidden), layer(hidden, depth)
        for tokens in MOE_TOKENS:
            chosen, rows = routing(tokens, experts, top_k), tokens * top_k

            def gemm(made, inputs, fan_out):
                tuning = get_heuristics_config(made.humming_config, shape_m=rows, gemm_type="indexed")
                _, _, order, owners, padded = generate_moe_tensors(
                    chosen, experts, "indexed", tuning["block_shape"][0]
                )
                options = {
                    "tuning_config": json.dumps(tuning),
                    "compute_config": json.dumps({"gemm_type": "indexed"}),
                }
                return lambda: made(
                    inputs,
                    sorted_ids=order,
                    expert_ids=owners,
                    num_tokens_padded=padded,
                    top_k=fan_out,
                    **options,
                )

            first = gemm(up, torch.randn(tokens, hidden, dtype=BF16), top_k)
            second = gemm(down, torch.randn(rows, depth, dtype=BF16), 1)
            report_moe(model, tokens, chosen, humming=microseconds(lambda: (first(), second())))


def attention():
    """FlashInfer's paged decode; gpt-oss needs the sink wrapper."""
    import flashinfer

    page, batch, length = 16, 128, 2048
    pages = batch * length // page
    table = (
        torch.arange(0, pages + 1, length // page).int(),
        torch.randperm(pages).int(),
        torch.full((batch,), page).int(),
    )
    workspace = torch.zeros(256 << 20, dtype=torch.uint8)
    for model, heads, kv_heads, dim, dtype in (
        ("nemotron-3-nano", 32, 2, 128, BF16),
        ("nemotron-3-nano", 32, 2, 128, torch.float8_e4m3fn),
        ("falcon-h1-7b", 12, 2, 128, BF16),
        ("gpt-oss-20b", 64, 8, 64, BF16),
    ):
        q = torch.randn(batch, heads, dim, dtype=BF16)
        kv = torch.randn(pages, 2, page, kv_heads, dim, dtype=BF16).to(dtype)
        if model.startswith("gpt-oss"):
            wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
                workspace, backend="fa2", head_dim_qk=dim, head_dim_vo=dim
            )
            wrapper.plan(
                torch.arange(batch + 1).int(),
                *table,
                heads,
                kv_heads,
                dim,
                page,
                causal=True,
                q_data_type=BF16,
                kv_data_type=dtype,
            )
            extra = (torch.randn(heads), dim**-0.5)
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, use_tensor_cores=True, backend="fa2"
            )
            wrapper.plan(*table, heads, kv_heads, dim, page, q_data_type=BF16, kv_data_type=dtype)
            extra = ()
        us = microseconds(lambda: wrapper.run(q, kv, *extra))
        report(
            op="attention",
            model=model,
            kv=str(dtype),
            batch=batch,
            length=length,
            MB=kv.nbytes / 1e6,
            flashinfer=us,
        )


if __name__ == "__main__":
    torch.set_default_device("cuda")
    failed = False
    for name in sys.argv[1:]:
        began = time.monotonic()
        try:
            globals()[name]()
        except Exception:
            failed = True
            traceback.print_exc()
        report(part=name, seconds_with_compiling=round(time.monotonic() - began))
    sys.exit(failed)
