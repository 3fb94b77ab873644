"""Holds Octavo to what its releases offered and stored. Each release has a folder, which `record.py` wrote.

Everything here uses only the `octavo` command, HTTP and the names that `octavo` exports, and nothing from the
other tests. So it runs against any release, and no change of the internals is a reason to edit it.
"""

from pathlib import Path

RELEASES = sorted(
    Path(__file__).parent.glob("[0-9]*.*"), key=lambda folder: [int(part) for part in folder.name.split(".")]
)
