"""Runs inside a rank's process, and records what its runner does."""

import time
import zlib

_steps = []


def install(delay_seconds, global_seed):
    import torch

    from moray_worker.execution.runner import Runner

    torch.manual_seed(global_seed)
    _steps.clear()
    sample = getattr(Runner.sample, "original", Runner.sample)

    def recording(runner, plan, logits):
        time.sleep(delay_seconds)
        staging = sample(runner, plan, logits)
        tokens = runner.model_pass.last_tokens[plan.sections().sample_slots.tolist()].tolist()
        _steps.append((zlib.crc32(plan.words.tobytes()), tokens))
        return staging

    recording.original = sample
    Runner.sample = recording


def steps():
    return _steps


def fail_next_step():
    from moray_worker.execution.runner import Runner

    forward = Runner.forward

    def failing(runner, plan):
        Runner.forward = forward
        raise RuntimeError("an illegal memory access")

    Runner.forward = failing
