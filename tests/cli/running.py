import subprocess
import sys


def moray_command(*arguments):
    return [sys.executable, "-m", "moray", *map(str, arguments)]


def run_moray(*arguments, status=0, **options):
    result = subprocess.run(moray_command(*arguments), capture_output=True, text=True, timeout=500, **options)
    assert result.returncode == status, result.stderr
    return result
