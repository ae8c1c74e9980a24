import pytest


@pytest.fixture(autouse=True)
def lock_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBUDGET_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "locks"
