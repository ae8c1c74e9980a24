"""Whether a saved profile speaks for the deployment that is planned."""

import shlex
from collections.abc import Iterator, Mapping

from kvbudget._errors import InputError
from kvbudget._profile import Profile
from kvbudget._units import MiB, format_size
from kvbudget.models import ModelFiles
from kvbudget.models._fingerprint import config_fingerprint, same_model
from kvbudget.planning._records import Figure
from kvbudget.planning._settings import flag

# Measured weights include the allocator's rounding, and an engine's tables and input buffers.
_LEAST_SHARE, _MOST_SHARE, _BUFFER_BYTES = 0.97, 1.1, 512 * MiB


def check_profile(
    saved: Profile,
    files: ModelFiles,
    settings: Mapping[str, object],
    *,
    weights: Figure,
    tower: bool,
) -> None:
    """Raise ``InputError`` if the profile measured something else.

    Its labels are compared with ``settings``, and its weights with one rank's as counted.
    """
    labels = saved.labels
    if "model" in labels:  # Unless it says otherwise, a model was measured whole.
        labels = {"tensor_parallel_size": "1", "pipeline_parallel_size": "1"} | labels
        if not same_model(labels["model"], config_fingerprint(files.config)):
            raise InputError("the profile was measured on another model; profile this one")
    differing = [
        word
        for name, value in settings.items()
        if labels.get(name, str(value)) != str(value)
        for word in (flag(name), labels[name])
    ]
    if differing:
        raise InputError(
            f"the profile was measured with other settings; plan with {shlex.join(differing)}, "
            "or profile again"
        )
    if labels.get("idle_tower") == "True" and not tower:
        raise InputError(
            "the profile's weights include a vision tower that this plan leaves out; "
            "plan with the tower, or without --profile"
        )
    if not saved.weights_bytes or saved.transient_bytes is None:
        raise InputError(
            "the profile shows no weights or no peak; measure on a device with allocator "
            "statistics, from a baseline taken before the weights load"
        )
    least, most = weights.low * _LEAST_SHARE, weights.high * _MOST_SHARE + _BUFFER_BYTES
    if not least <= saved.weights_bytes <= most:
        raise InputError(
            f"the profile is of other weights: {format_size(saved.weights_bytes)}, where this "
            f"model has {format_size(weights.bytes)} on a card; profile this one"
        )


def profile_warnings(saved: Profile, card_name: str) -> Iterator[str]:
    labels = saved.labels
    if "model" not in labels:
        yield "The profile has no labels, so only the size of its weights was checked."
    if labels.get("emulated") == "True":
        yield (
            "The profile comes from a fake device, so it lacks the non-torch memory that a real "
            "card's libraries take."
        )
    elif labels.get("device", card_name) != card_name:
        yield f"The profile comes from another card, {labels['device']}, whose kernels may differ."
    if labels.get("idle_tower") == "True":
        yield "The profile ran text only, so it lacks the vision tower's activations."
