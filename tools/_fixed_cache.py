"""Run inside a dry run: before vLLM plans its cache, have it plan one of a fixed size as well."""

import copy
import json
import os
from typing import Any

from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.engine import core

plan_kv_cache = core.plan_kv_cache


def plan_both(config: Any, layers: Any, available: Any, groups: Any) -> Any:
    trial = copy.copy(config)
    trial.model_config = copy.copy(config.model_config)  # It may shorten the context.
    fixed = [int(os.environ["FIXED_CACHE_BYTES"])] * len(available)
    try:
        pool, _ = plan_kv_cache(trial, layers, fixed, groups)
    except ValueError:
        answer = None
    else:
        answer = {"num_blocks": pool.num_blocks, "kv_tokens": get_kv_cache_capacity(trial, pool)[0]}
    print("fixed cache:", json.dumps(answer))
    return plan_kv_cache(config, layers, available, groups)


core.plan_kv_cache = plan_both
