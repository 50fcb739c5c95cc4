"""Each agent: how it is set up and run, and the calls to its own tools that do the task."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.agents.puppet import Call
from conformance.serving import ROOT

MODEL_NAME = "local"
INSTALLED = ROOT / ".conformance" / "agents"
OPENCODE = INSTALLED / "node_modules/.bin/opencode"


@dataclass(frozen=True)
class Agent:
    name: str
    first: Sequence[object]  # The command for a first turn, which the task follows.
    again: Sequence[object]
    edit: Callable[[Path, str, str], Sequence[Call]]  # In this file, replace this with that.
    files: dict[str, str] = field(default_factory=dict)  # In its home.
    environment: dict[str, str] = field(default_factory=dict)


def documented(heading: str, language: str) -> str:
    section = (ROOT / "docs/agents.md").read_text().partition(f"## {heading}\n")[2]
    return section.partition(f"```{language}\n")[2].partition("```")[0]


def _program(path: str) -> Path:
    return next(INSTALLED.glob(f"lib/*/site-packages/{path}"))


def codex() -> Agent:
    def edit(path: Path, old: str, new: str) -> list[Call]:
        patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old}\n+{new}\n*** End Patch"
        return [Call("exec_command", {"cmd": f"apply_patch <<'EOF'\n{patch}\nEOF"})]

    command = [
        _program("codex_cli_bin/bin/codex"),
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "workspace-write",
    ]
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
    files = {".codex/config.toml": quiet + documented("Codex", "toml")}
    return Agent("Codex", command, [*command, "resume", "--last"], edit, files)


def claude_code() -> Agent:
    def edit(path: Path, old: str, new: str) -> list[Call]:
        file = {"file_path": str(path)}
        return [Call("Read", file), Call("Edit", file | {"old_string": old, "new_string": new})]

    command = [_program("claude_agent_sdk/_bundled/claude"), "--print", "--permission-mode", "acceptEdits"]
    environment = dict(re.findall(r"export (\w+)=(\S+)", documented("Claude Code", "sh")))
    return Agent("Claude Code", command, [*command, "--continue"], edit, environment=environment)


def opencode() -> Agent:
    def edit(path: Path, old: str, new: str) -> list[Call]:
        file = {"filePath": str(path)}
        return [Call("read", file), Call("edit", file | {"oldString": old, "newString": new})]

    files = {".config/opencode/opencode.json": documented("OpenCode", "json")}
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")}
    return Agent("OpenCode", [OPENCODE, "run"], [OPENCODE, "run", "--continue"], edit, files, quiet)


def on_anthropics_sdk() -> Agent:
    def edit(path: Path, old: str, new: str) -> list[Call]:
        file = {"path": path.name}
        return [Call("read_file", file), Call("edit_file", file | {"old": old, "new": new})]

    command = [sys.executable, Path(__file__).with_name("sdk_agent.py"), MODEL_NAME]
    environment = {"ANTHROPIC_BASE_URL": "http://127.0.0.1:8000", "ANTHROPIC_API_KEY": "unused"}
    return Agent("Anthropic's SDK", command, command, edit, environment=environment)


AGENTS = {
    "codex": codex,
    "anthropic-sdk": on_anthropics_sdk,
    "claude-code": claude_code,
    "opencode": opencode,
}
