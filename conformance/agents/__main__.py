"""`make conformance-agents`: each agent edits a file in each of two turns, and can reach only loopback."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from conformance.agents.programs import AGENTS, INSTALLED, MODEL_NAME, Agent
from conformance.agents.prompter import ASIDE, prompting
from conformance.agents.puppet import CONTEXT, FORMATS, Line, Puppet
from conformance.clients import MODEL, require
from conformance.serving import RESULTS, client_python, log_of, moray
from moray_worker.describe.metadata import open_checkpoint

LEAST_REUSE = 0.9
STATES = ('colour = "red"', 'colour = "grün"', 'colour = "<blue>"')
TASKS = ("Make the colour green, in German.", "Now make it blue, in angle brackets.")
ANSWERS = ("It is green now.", "It is blue now.")


def script(agent: Agent, file: Path) -> list[list[Line]]:
    """The model's replies in each turn."""
    return [[*agent.edit(file, *STATES[turn : turn + 2]), answer] for turn, answer in enumerate(ANSWERS)]


def check(agent: Agent, url: str, puppet: Puppet, file: Path, name: str) -> str:
    home = RESULTS / name
    shutil.rmtree(home, ignore_errors=True)
    for path, text in ({".profile": ""} | agent.files).items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    file.write_text(f"{STATES[0]}\n")
    # Nothing of the user's own settings or keys reaches the agent.
    environment = {"HOME": str(home), "PATH": os.defpath, "PWD": str(file.parent)} | agent.environment
    turns = []
    for turn, lines in enumerate(script(agent, file)):
        log = log_of(f"{name}-turn-{turn + 1}")
        with prompting(url, puppet, lines) as prompter, log.open("w") as output:
            command = [*map(str, agent.again if turn else agent.first), TASKS[turn]]
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            status = subprocess.run(
                command, cwd=file.parent, env=environment, timeout=900, **pipes
            ).returncode
        require(not prompter.refusals, f"Moray refused {agent.name}: {prompter.refusals}")
        require(status == 0 and ANSWERS[turn] in log.read_text(), f"{agent.name} did not finish; see {log}")
        require(file.read_text() == f"{STATES[turn + 1]}\n", f"{agent.name} did not edit the file; see {log}")
        turns.append(prompter.usages)
    earlier, reused = turns[0][-1].prompt + turns[0][-1].reply, turns[1][0].cached
    verdict = f"the second turn reused {reused:,} of the first's {earlier:,} tokens ({reused / earlier:.1%})"
    require(reused >= LEAST_REUSE * earlier, f"{agent.name}: {verdict}; all requests: {turns}")
    return verdict


def check_all(names: list[str], variants: list[str], tokenizer: Path, scratch: Path) -> None:
    agents, file = {name: AGENTS[name]() for name in names}, scratch / "project" / "theme.toml"
    file.parent.mkdir()
    shutil.copy(RESULTS.parents[1] / "docs/architecture.md", file.with_name("AGENTS.md"))
    lines = [line for agent in agents.values() for turn in script(agent, file) for line in turn]
    for variant in variants:
        puppet = Puppet(scratch / variant, variant, tokenizer, [ASIDE, *lines])
        flags = ("--served-model-name", MODEL_NAME, "--device", "cpu", "--max-model-len", CONTEXT)
        with moray(f"agents-{variant}", puppet.folder, *flags) as server:
            for name, agent in agents.items():
                verdict = check(agent, server.url, puppet, file, f"{name}-{variant}")
                print(f"{agent.name} on {variant}: {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tokenizer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.tokenizer is None:  # All that needs the network comes first.
        client_python("agents")
        if "opencode" in arguments.agents:
            subprocess.run(
                ["npm", "install", "--silent", "--prefix", INSTALLED, "opencode-ai@1.19.5"], check=True
            )
        tokenizer = open_checkpoint(MODEL, weights=False).folder / "tokenizer.json"
        again = [sys.executable, "-m", __package__, *sys.argv[1:], "--tokenizer", tokenizer]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *map(str, again)])
    require([name for _, name in socket.if_nameindex()] == ["lo"], "the agents must have only loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        check_all(arguments.agents, arguments.formats, arguments.tokenizer, Path(scratch))


if __name__ == "__main__":
    main()
