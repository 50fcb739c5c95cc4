"""Run a model directly, without an engine, with its ranks as threads that talk over gloo."""

import socket
from concurrent.futures import ThreadPoolExecutor

import torch

from moray_kernels import PAGE_TOKENS, Batch, KernelOptions, ReferenceOperations
from moray_worker.describe.metadata import open_checkpoint
from moray_worker.layers.collectives import join_group
from moray_worker.startup.loading import load_model

CPU = torch.device("cpu")


def on_ranks(size, work, timeout_seconds=60):
    """`work(group)` on every rank, as a list of results."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()

    def run(rank):
        own = listener if rank == 0 else None
        group = join_group(rank, size, address, CPU, listener=own, timeout_seconds=timeout_seconds)
        try:
            return work(group)
        finally:
            group._gloo = None  # Hangs up, so that no other rank waits for one that has failed.

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def load_on_cpu(folder, group, dtype=torch.float32, quantization=None, **arguments):
    load_format = arguments.get("load_format", "auto")
    checkpoint = open_checkpoint(folder, weights=load_format != "dummy").under_flags(
        load_format, quantization
    )
    return load_model(checkpoint, ReferenceOperations(KernelOptions(dtype=dtype), CPU), group, **arguments)


def sequence_logits(model, token_ids, chunks=None):
    """The logits after every token, fed in `chunks` of those lengths. A later chunk of 1 is a decode step."""
    device = model.operations.device
    pages = -(-len(token_ids) // PAGE_TOKENS)
    caches = model.allocate_caches(2, pages + 1)
    page_table = torch.tensor([[0] * pages, range(pages, 0, -1)], dtype=torch.int32, device=device)
    tokens = torch.tensor(token_ids, dtype=torch.int32, device=device)
    position, logits = 0, []
    for chunk in tokens.split(chunks or len(tokens)):
        if len(chunk) == 1 and position:
            batch = Batch.from_rows([(1, position)], [], page_table)
        else:
            batch = Batch.from_rows([], [(1, position, len(chunk))], page_table)
        logits.append(model.vocabulary.logits(model.forward(chunk, batch, caches))[:, : model.vocab_size])
        position += len(chunk)
    return torch.cat(logits)


def logprobs_on_ranks(folder, size, token_ids, chunks=None, **arguments):
    """The logprobs after every token, on which all ranks must agree to the bit."""
    first, *others = on_ranks(
        size, lambda group: sequence_logits(load_on_cpu(folder, group, **arguments), token_ids, chunks)
    )
    assert all(torch.equal(first, other) for other in others)
    return first.log_softmax(-1)
