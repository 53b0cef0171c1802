"""This module names the code that a result was measured with."""

import json
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path


def commit() -> str | None:
    """Return the commit of the running code, or None if it is unknown.

    In a checkout, "-dirty" follows it if there are changes. A package installed from a git URL gives that commit.
    """
    root = Path(__file__).resolve().parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.stdout.strip() or None
    installed = next(iter(distributions(name="drafthead")), None)
    if installed is None:
        return None
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
