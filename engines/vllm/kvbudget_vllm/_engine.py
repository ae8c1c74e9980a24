"""A release of vLLM behind the engine contract."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from kvbudget.cards import Card
from kvbudget.planning import Plan, Request
from kvbudget.planning.toolkit import BudgetRule, Flags, LayoutSpace, LoggedStart, as_args
from kvbudget_vllm import _remarks
from kvbudget_vllm._advice import Adviser, pin
from kvbudget_vllm._attention.backend import ANY, only_backend
from kvbudget_vllm._checks import kernels_run
from kvbudget_vllm._flags import check_flags_exist, command_line
from kvbudget_vllm._layouts import layout_space
from kvbudget_vllm._planner import solve
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._shorthands import served

_TAG = r"(?::v(?P<release>\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?))?"
# Container images whose entry point is the server, by the engine's first platform.
_IMAGES = {"cuda": rf"(?:^|/)vllm-openai[\w-]*{_TAG}", "ascend": rf"(?:^|/)vllm-ascend{_TAG}"}
_DRY_RUNNERS = {"cuda": "kvbudget_vllm._dry_run:VLLM", "ascend": "kvbudget_vllm._dry_run:ASCEND"}


class VllmEngine:
    """One release of vLLM. A fork makes its own with ``fork``."""

    variables = r"(VLLM|NCCL|HCCL|ASCEND|PYTORCH|TORCH|FLASHINFER)_\w+"
    across_nodes = r"ray|-n|-dp[a-z]|--(nnodes|headless|data-parallel-(?!size$).*)"

    def __init__(self, release: Release) -> None:
        self._release = release
        self.name: str = release.name
        self.title: str = release.title
        self.platforms: Sequence[str] = release.platforms

    @functools.cached_property
    def flags(self) -> Flags:
        return command_line(self._release.flags, self.name)

    def __repr__(self) -> str:
        return f"<VllmEngine {self.name}>"

    def fork(
        self, name: str, platform: str, *, rule: BudgetRule | None = None, **defaults: Any
    ) -> "VllmEngine":
        """Make an engine that is this release on another platform.

        ``rule`` sizes its cache, and ``defaults`` are ``utilization`` and ``block_size``. Like
        vLLM's own base worker, it has no extensible cache.
        """
        if platform not in self.platforms:  # Its kernels are the fork's own.
            backends = only_backend(ANY, ANY._replace(name="auto_mla", latent=True))
            defaults |= {"backends": backends, "quantizations": None}
        release = attrs.evolve(
            self._release, name=name, platforms=(platform,), extensible=False, **defaults
        )
        return VllmEngine(attrs.evolve(release, rule=rule or release.rule))

    @property
    def dry_run_platforms(self) -> list[str]:
        return [each for each in self.platforms if each in _DRY_RUNNERS]

    @property
    def dry_runner(self) -> str | None:
        return _DRY_RUNNERS.get(self.platforms[0])

    @property
    def images(self) -> str | None:
        return _IMAGES.get(self.platforms[0])

    def read_log(self, text: str) -> LoggedStart | None:
        from kvbudget_vllm._logs import is_ascend, read_log

        ours = self.platforms[0] in _IMAGES and is_ascend(text) == ("ascend" in self.platforms)
        return read_log(text) if ours else None

    def layouts(self, request: Request, settings: Settings, /) -> LayoutSpace:
        check_flags_exist(settings, self._release.flags, self.name)
        served_request, settings = served(request, settings)
        return layout_space(served_request, self._release.on(request.card), settings)

    def defaults(self, card: Card, /) -> dict[str, Any]:
        tokens, sequences = self._release.batch_defaults(card, False)
        return {
            "gpu_memory_utilization": self._release.utilization,
            "max_num_batched_tokens": tokens,
            "max_num_seqs": sequences,
        }

    def plan(self, request: Request, settings: Settings, /) -> Plan:
        release = self._release.on(request.card)
        check_flags_exist(settings, release.flags, release.name)
        request, settings = served(request, settings)
        outcome = solve(request, release, settings)
        adviser = Adviser(request, release, outcome)
        plan = attrs.evolve(
            outcome.plan,
            cache=attrs.evolve(outcome.plan.cache, largest_model_len=adviser.longest_context({})),
            notes=tuple(_remarks.notes(request, release, outcome)),
            warnings=tuple(_remarks.warnings(request, release, outcome)),
        )
        if plan.fits:
            return attrs.evolve(plan, pin_args=as_args(pin(release, outcome)))
        if not request.advice or kernels_run(release, outcome.features, settings):
            return plan
        advice = adviser.advise()
        if any(each.args[:-1] == ("--max-model-len",) for each in advice):
            return attrs.evolve(plan, advice=advice)
        problem = f"{plan.problem} No context length alone can help."
        return attrs.evolve(plan, advice=advice, problem=problem)
