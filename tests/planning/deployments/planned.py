"""What `plan` says of a deployment."""

from kvbudget.planning import plan
from tests.planning.deployments.deployment import FIXED_BYTES


def planned(deployment, folder):
    """Give its plan as written, and its plan with the fixed cache."""
    model, args = deployment.write(folder)
    common = {"engine": "vllm-0.36", "advice": False, "environment": deployment.environment or {}}
    fixed = [*args, "--kv-cache-memory-bytes", str(FIXED_BYTES)]
    return [plan(model, deployment.card, args=each, **common) for each in (args, fixed)]
