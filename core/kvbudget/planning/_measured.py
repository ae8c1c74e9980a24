"""Using a saved profile in place of a played start-up."""

import attrs

from kvbudget._errors import InputError
from kvbudget._profile import Profile
from kvbudget._records import Snapshot
from kvbudget.planning._deployment import Deployment
from kvbudget.planning._models.config import config_fingerprint
from kvbudget.planning._settings import flag
from kvbudget.planning._startup import ROOM_BYTES, Startup


def measured_startup(deployment: Deployment, saved: Profile) -> Startup:
    """Raises ``InputError`` if the profile's labels say that it measured something else."""
    labels = saved.labels
    if "model" in labels:  # Unless it says otherwise, a model was measured whole.
        labels = {"tensor_parallel_size": "1", "pipeline_parallel_size": "1"} | labels
    if labels.get("model") not in (None, config_fingerprint(deployment.request.files.config)):
        raise InputError("the profile was measured on another model; profile this one")
    planned = {
        "dtype": deployment.dtype,
        "quantization": deployment.settings.quantization,
        "max_num_batched_tokens": deployment.batch_tokens,
        "max_num_seqs": deployment.sequences,
        "tensor_parallel_size": deployment.split.ranks,
        "pipeline_parallel_size": len(deployment.stages),
    }
    differing = [
        f"{flag(name)} {labels[name]}"
        for name, value in planned.items()
        if labels.get(name, str(value)) != str(value)
    ]
    if differing:
        raise InputError(
            f"the profile was measured with other settings; plan with {' '.join(differing)}, "
            "or profile again"
        )
    if labels.get("idle_tower") == "True" and not deployment.model.tower:
        raise InputError(
            "the profile's weights include a vision tower that this plan leaves out; "
            "plan with the tower, or without --profile"
        )
    if not saved.weights_bytes or saved.transient_bytes is None:
        raise InputError(
            "the profile shows no weights or no peak; measure on a device with allocator "
            "statistics, from a baseline taken before the weights load"
        )
    roomy = attrs.evolve(
        saved,
        baseline=_with_room(saved.baseline),
        before=_with_room(saved.before),
        after=_with_room(saved.after),
    )
    return Startup(profile=roomy, parameter_bytes=saved.weights_bytes, measured=True)


def _with_room(reading: Snapshot) -> Snapshot:
    """The planned card sets the limits, not the one that was measured."""
    return attrs.evolve(
        reading,
        free_bytes=reading.free_bytes + ROOM_BYTES,
        total_bytes=reading.total_bytes + ROOM_BYTES,
    )
