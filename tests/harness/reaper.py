"""Kills the process groups and removes the directories that are still registered when its parent exits.

It reads `+ITEM` and `-ITEM` lines until the pipe closes, which happens on any exit of the parent, even by SIGKILL.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    items = set()
    for line in sys.stdin:
        (items.add if line[0] == "+" else items.discard)(line[1:].rstrip("\n"))
    group_ids = set(filter(str.isdigit, items))
    for group_id in group_ids:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(group_id), signal.SIGKILL)
    for directory in items - group_ids:
        shutil.rmtree(directory, ignore_errors=True)
