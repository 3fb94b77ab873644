"""A program that was written against a release keeps working. Anything may be added, and nothing removed."""

import subprocess
import sys
from pathlib import Path

import pytest

import octavo
from tests.released import RELEASES
from tests.released.survey import survey
from tests.released.survey.requests import is_widened


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return survey(RELEASES[-1] / "models", tmp_path_factory.mktemp("survey"))


@pytest.mark.parametrize("listing", ["requests", "replies", "metrics", "commands", "python"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_nothing_has_gone(today, release, listing):
    released = (release / f"{listing}.txt").read_text().splitlines()
    gone = [fact for fact in released if fact not in today[listing]]
    if listing == "requests":
        gone = [fact for fact in gone if not is_widened(fact, today[listing])]
    assert released
    assert not gone, "These were released, and no longer hold:\n" + "\n".join(gone)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"low"', "string", True),
        ('"low"', '"high"', False),
        ("1", "integer, >= 1", True),
        ("integer, >= 0, <= 20", "number, >= -1", True),
        ("integer, >= 0, <= 20", "integer, >= 0, <= 5", False),
        ("number, > 0", "number, >= 0", True),
        ("number, >= 0", "number, > 0", False),
        ("number", "integer", False),
        ("array", "array, length <= 8", False),
    ],
)
def test_a_field_may_take_more_but_not_less(old, new, expected):
    assert is_widened(f".field: {old}", {f".field: {new}", ".other: string"}) == expected


def test_the_command_is_installed():
    printed = subprocess.check_output([Path(sys.executable).with_name("octavo"), "--version"], text=True)
    assert printed == f"octavo {octavo.__version__}\n"
