"""What a process must be told in order to join a run's machine."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import attrs

from kvbudget_fake._driver.settings import Settings
from kvbudget_fake._launching import CARD_VARIABLE

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
# `kvbudget fit` and `kvbudget run` keep a process of this name above all of their command's.
_KEEPER = "command-keeper"


@attrs.frozen(kw_only=True)
class Handover:
    """``books`` is the path and inode of the shared books, where the system can share them.

    ``folder`` takes the reports of a run by ``fit`` or ``run``: with ``records``, every allocation,
    and with ``snapshots``, each process's memory snapshot.
    """

    settings: Settings
    books: list[Any] | None
    folder: str | None = None
    records: bool = False
    snapshots: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"settings": Settings.from_dict(fields["settings"])})

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Give what to add to an environment, so that Python starts on the machine."""
        fields = attrs.asdict(self) | {"settings": self.settings.to_dict()}
        variables = {CARD_VARIABLE: json.dumps(fields), "PYTHONPATH": python_path(environment)}
        if self.settings.device_type == "npu":
            variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # The real torch_npu needs CANN.
        return variables

    def first_variables(self) -> dict[str, str]:
        """A visibility variable from outside the run is about real cards, if there is one fake."""
        name = self.settings.visibility_variable
        reset = {name: "0"} if self.settings.count == 1 and name in os.environ else {}
        return self.variables(os.environ) | reset


def python_path(environment: Mapping[str, str]) -> str:
    entries = environment.get("PYTHONPATH", "")
    if entries.split(os.pathsep)[0] == _STARTUP_FOLDER:
        return entries
    return os.pathsep.join(filter(None, [_STARTUP_FOLDER, entries]))


def lost_variables() -> dict[str, str]:
    """Find the variables that this process would have, had a shell not emptied its environment."""
    pid = os.getppid()
    with suppress(OSError):  # Only Linux has these files.
        while pid > 1:
            status = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            name, _, rest = status.partition("(")[2].rpartition(")")
            if name == _KEEPER:
                entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
                pairs = (entry.partition("=")[::2] for entry in entries)
                return {k: v for k, v in pairs if k in (CARD_VARIABLE, "KVBUDGET_DEVICE")}
            pid = int(rest.split()[1])
    return {}
