"""Write the Python stubs of every .proto file, or with --check fail if the checked-in ones are stale."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent

# protoc makes its output refuse any runtime older than itself. The stubs use nothing that the oldest
# protobuf and grpcio in pyproject.toml lack, and users often cannot upgrade either.
VERSION_CHECKS = re.compile(
    r"^from google\.protobuf import runtime_version.*?\n"
    r"|^_runtime_version\.ValidateProtobufRuntimeVersion\(.*?^\)\n"
    r"|^GRPC_GENERATED_VERSION = .*?^    \)\n",
    re.DOTALL | re.MULTILINE,
)


def generate_stubs() -> dict[Path, str]:
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("moray_protos/*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
        subprocess.run([*protoc, *outputs, *sources], cwd=ROOT, check=True)
        return {
            ROOT / path.relative_to(folder): VERSION_CHECKS.sub("", path.read_text())
            for path in Path(folder).glob("moray_protos/*")
        }


def main() -> None:
    stale = {
        path: text for path, text in generate_stubs().items() if not path.exists() or path.read_text() != text
    }
    if stale and "--check" in sys.argv:
        sys.exit(f"Stale stubs: {', '.join(sorted(path.name for path in stale))}. Run `make protos`.")
    for path, text in stale.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
