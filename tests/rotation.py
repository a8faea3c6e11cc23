"""Which of the operators' cases this run takes.

All of them take too long for every change, so a run takes each STRIDE-th one. The commit decides where it
starts, so that successive commits cover them all.
"""

import os
import subprocess
from pathlib import Path


def _commit_number():
    """The commit's hash, which a shallow clone knows too. It is 0 where there is no git or no checkout."""
    try:
        command = ["git", "rev-parse", "HEAD"]
        return int(subprocess.check_output(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL), 16)
    except (OSError, subprocess.CalledProcessError):
        return 0


STRIDE = int(os.environ.get("ZOO_CASE_STRIDE") or 8)
OFFSET = int(os.environ.get("ZOO_CASE_OFFSET") or _commit_number()) % STRIDE
# The workers of xdist inherit this, so they agree even if a commit is made while they start.
os.environ["ZOO_CASE_OFFSET"] = str(OFFSET)


def sample(cases, shift):
    """Each STRIDE-th case. Another `shift` gives other cases in the same run."""
    return cases[(OFFSET + shift) % STRIDE :: STRIDE]
