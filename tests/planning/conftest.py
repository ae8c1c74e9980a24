import json

import pytest

from tests.planning.models import CONFIGS


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Write a config, given whole or by its name in configs.json, to a new folder."""

    def write(config, **changes):
        folder = tmp_path_factory.mktemp("model")
        fields = CONFIGS[config] if isinstance(config, str) else config
        (folder / "config.json").write_text(json.dumps(fields | changes))
        return folder

    return write
