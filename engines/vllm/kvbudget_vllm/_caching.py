"""The steps from a model's layers to its block pool, between which features have their say."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbudget.models import GatedDeltaNet, Mamba2, Model
from kvbudget.planning import Request
from kvbudget_vllm._attention.choice import Kernels
from kvbudget_vllm._batch import Batch, Context
from kvbudget_vllm._dtypes import Dtypes
from kvbudget_vllm._paging.groups import Paging
from kvbudget_vllm._paging.layout import StageCaches, choose_paging, lay_out_pool, stage_caches
from kvbudget_vllm._paging.pool import BlockPool
from kvbudget_vllm._parallel import Parallel
from kvbudget_vllm._release import Release
from kvbudget_vllm._settings import Settings
from kvbudget_vllm._variables import Variables


def is_recurrent(model: Model) -> bool:
    return model.has(GatedDeltaNet) or model.has(Mamba2)


class Caching(NamedTuple):
    request: Request
    release: Release
    settings: Settings
    variables: Variables
    model: Model
    parallel: Parallel
    context: Context
    batch: Batch

    def stages(self, model: Model, dtypes: Dtypes, kernels: Kernels) -> list[StageCaches]:
        split, stages = self.parallel.split, self.parallel.stages
        return self.request.reuse(stage_caches, model, split, dtypes, stages, kernels)

    def draft_caches(self, draft: Model, dtypes: Dtypes, kernels: Kernels) -> list[StageCaches]:
        whole = self.parallel._replace(stages=(range(len(draft.layers)),))
        return self._replace(parallel=whole).stages(draft, dtypes, kernels)

    def paging(self, kernels: Kernels) -> Paging:
        request, release, settings, variables, model, _, context, _ = self
        return choose_paging(
            model, settings, variables, release, request.card, kernels.block_size, context.length
        )

    def pool(self, stages: Sequence[StageCaches], paging: Paging) -> BlockPool:
        settings, release = self.settings, self.release
        pool = lay_out_pool(self.model, stages, paging, settings, release, self.batch.tokens)
        if settings.decode_context_parallel_size == 1:
            return pool
        from kvbudget_vllm._context_parallel import dealt

        holds = release.holds_dealt_states and settings.caches_prefixes
        return dealt(pool, settings.decode_context_parallel_size, holds_a_state=holds)
