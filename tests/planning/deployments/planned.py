"""What `plan` says of a deployment."""

import argparse

import attrs

from kvbudget.cards import Overheads, find_card
from kvbudget.planning import Request
from kvbudget_vllm import engines
from tests.planning.deployments.deployment import FIXED_BYTES

[ENGINE] = (each for each in engines if each.name == "vllm-0.36")


def planned(deployment, folder, overheads):
    """Give its plan as written, and that with the fixed cache, under a dry run's constants."""
    model, args = deployment.write(folder)
    request = Request(
        model=str(model),
        card=attrs.evolve(find_card(deployment.card), overheads=Overheads(**overheads)),
        environment=deployment.environment or {},
        advice=False,
    )
    settings = ENGINE.flags.parse(argparse.ArgumentParser(), args).settings
    fixed = settings | {"kv_cache_memory_bytes": FIXED_BYTES}
    return [ENGINE.plan(request, ENGINE.flags.read(each)) for each in (settings, fixed)]
