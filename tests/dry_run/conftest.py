import sys

import pytest

from tests.planning.conftest import model  # noqa: F401

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="module")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVBUDGET_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
