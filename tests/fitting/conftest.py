import sys
import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    """Write a Python script, and return the end of a `fit` command line that runs it."""

    def write(source, name="job.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return ["--", sys.executable, path]

    return write
