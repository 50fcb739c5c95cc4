import argparse
import asyncio

from moray_worker.contract.errors import StartupError, as_startup_error

HELP = "Work with Moray's GPU kernels."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    build = actions.add_parser("build", help="Compile every kernel into the cache. Needs nvcc, and no GPU.")
    build.add_argument(
        "--arch",
        action="append",
        metavar="TARGET",
        help="Such as sm_80 or sm_90a. Repeatable. Default: this machine's GPUs.",
    )


async def run(arguments: argparse.Namespace) -> None:
    from moray_kernels import KernelError, build_kernels

    with as_startup_error(KernelError):
        libraries = await asyncio.to_thread(build_kernels, arguments.arch or _architectures_here())
    for library in libraries:
        print(library)


def _architectures_here() -> list[str]:
    import torch

    from moray_kernels.cuda.build import architecture_of

    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    if not capabilities:
        raise StartupError("this machine has no GPU, so name a target: --arch sm_90a")
    return [architecture_of(capability) for capability in sorted(capabilities)]
