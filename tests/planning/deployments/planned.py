"""What `plan` says of a deployment."""

import argparse

from kvbudget.planning import plan
from kvbudget_vllm import engines
from tests.planning.deployments.deployment import FIXED_BYTES

[ENGINE] = (each for each in engines if each.name == "vllm-0.36")


def planned(deployment, folder):
    """Give its plan as written, and its plan with the fixed cache."""
    model, args = deployment.write(folder)
    common = {"engine": ENGINE, "advice": False, "environment": deployment.environment or {}}
    settings = ENGINE.flags.parse(argparse.ArgumentParser(), args).settings
    fixed = settings | {"kv_cache_memory_bytes": FIXED_BYTES}
    return [plan(model, deployment.card, **common, **each) for each in (settings, fixed)]
