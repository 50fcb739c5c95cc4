"""Translates between the replica protocol and the engine's own types."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch

from moray_protos import replica_pb2
from moray_worker.contract.request import Output, Request
from moray_worker.contract.sampling import Sampling, check_token_ids, options_in
from moray_worker.execution.runner import Runner
from moray_worker.scheduling.pools import PAGE_TOKENS


def request_from(submission: replica_pb2.Submission, grammars: Sequence[str], vocab_size: int) -> Request:
    """Raises ValueError for what would harm other requests. The coordinator should have refused it."""
    barred = [each.ids[:] for each in submission.barred]
    check_token_ids([*submission.stop_token_ids, *chain(*barred)], vocab_size)
    return Request(
        id=submission.id,
        prompt=array("i", submission.prompt),
        max_tokens=submission.max_tokens,
        sampling=Sampling.model_validate(options_in(submission.sampling), context={"vocab_size": vocab_size}),
        stop_token_ids=submission.stop_token_ids[:],
        generated=submission.generated[:],
        label=submission.request_id,
        snapshot_positions=submission.snapshot_positions[:],
        barred=barred,
        grammar=grammars[submission.grammar] if submission.HasField("grammar") else "",
    )


def update_from(output: Output) -> replica_pb2.Update:
    update = replica_pb2.Update(ids=output.ids, tokens=output.tokens, cached_tokens=output.cached_tokens)
    for index, (logprob, top_tokens, top_logprobs) in output.logprobs.items():
        update.logprobs.add(index=index, logprob=logprob, top_tokens=top_tokens, top_logprobs=top_logprobs)
    for request_id, position, entries in output.prompt_logprobs:
        scored = update.prompt_logprobs.add(id=request_id, position=position)
        for logprob, top_tokens, top_logprobs in entries:
            scored.entries.add(logprob=logprob, top_tokens=top_tokens, top_logprobs=top_logprobs)
    if output.queued_seconds:
        update.queued_seconds.update(output.queued_seconds)
    update.step_tokens = output.step_tokens
    for ending in output.endings:
        update.endings.add(id=ending.id, reason=ending.reason.name, message=ending.message)
    return update


def describe(runner: Runner) -> replica_pb2.ReplicaInfo:
    """Every rank calls this together, since it gathers their cards' names."""
    limits, device, options = runner.limits, runner.operations.device, runner.operations.options
    group = runner.group
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    name = torch.tensor(list(card.encode()[:64].ljust(64)), dtype=torch.uint8, device="cpu")
    all_reduce = {"all_reduce": group.all_reduce_method} if group.size > 1 else {}
    return replica_pb2.ReplicaInfo(
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.step_rows,
        max_num_batched_tokens=limits.step_tokens,
        kv_cache_tokens=limits.pages * PAGE_TOKENS,
        vocab_size=runner.model.vocab_size,
        device=device.type,
        cards=[bytes(each).decode().strip() for each in group.all_gather(name).tolist()],
        dtype=_name(options.dtype),
        kv_cache_dtype=_name(options.kv_dtype),
        mamba_ssm_cache_dtype=_name(options.state_dtype),
        kernels=runner.operations.choices() | all_reduce,
        weight_bytes=runner.model.weight_bytes,
        prefix_cache_tokens=limits.prefix_cache_tokens,
        speculation=limits.speculation.summary() if limits.speculation else "",
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
