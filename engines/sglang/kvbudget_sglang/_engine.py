"""A release of SGLang behind the engine contract.

Every pasted command of any engine loads this module, so the rest is imported once it is needed.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvbudget.planning import Plan, Request
    from kvbudget.planning.toolkit import Flags, LayoutSpace, LoggedStart
    from kvbudget_sglang._releases import Release
    from kvbudget_sglang._settings import Settings


class SglangEngine:
    title = "SGLang"
    platforms = ("cuda", "rocm")
    launchers = ("sglang serve", "-m sglang.launch_server")
    across_nodes = r"--(nnodes|node-rank|dist-init-addr|nccl-init-addr)"
    variables = r"(SGLANG|NCCL|PYTORCH|TORCH|FLASHINFER)_\w+"
    prints = "max_total_num_tokens={kv_tokens}"

    def __init__(self, release: Release) -> None:
        self._release = release
        self.name = release.name

    def __repr__(self) -> str:
        return f"<SglangEngine {self.name}>"

    @functools.cached_property
    def flags(self) -> Flags:
        from kvbudget_sglang._flags import command_line

        return command_line(self.launchers)

    def read_log(self, text: str) -> LoggedStart | None:
        if "server_args=" not in text and "Load weight begin. " not in text:
            return None
        from kvbudget_sglang._logs import read_log

        return read_log(text)

    def layouts(self, request: Request, settings: Settings, /) -> LayoutSpace:
        from kvbudget_sglang._layouts import layout_space

        return layout_space(request, self._release, settings)

    def plan(self, request: Request, settings: Settings, /) -> Plan:
        from kvbudget_sglang._advice import advised_plan

        return advised_plan(request, self._release, settings)
