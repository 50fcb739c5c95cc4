"""Compiles the kernels for an H100, an A100 and an RTX 50. A machine without nvcc fails here."""

import os
from concurrent.futures import ThreadPoolExecutor

from moray_kernels.cuda.build import SOURCES, build

sources = sorted(SOURCES.rglob("*.cu"))
# An RTX 50 runs an A100's code, but for attention, where it has an instruction that widens FP8.
targets = {"sm_90a": sources, "sm_80": sources, "sm_120": sorted(SOURCES.glob("attention/*.cu"))}
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    for job in [pool.submit(build, source, target) for target, own in targets.items() for source in own]:
        job.result()
