"""Other people's programs, which tests drive on loopback."""

import os
import shutil

import pytest


def program(*names):
    """The first of them that is on PATH. Without any the test is skipped, or in CI fails."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
