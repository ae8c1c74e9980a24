"""The servers of Kubernetes manifests, in whichever kind of object their pods are described."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from kvbudget._registry.catalogue import cards_named, list_cards
from kvbudget.launches._commands import in_container
from kvbudget.launches._grants import as_count
from kvbudget.launches._launch import Launch, left_out, unresolved
from kvbudget.launches._text import LARGEST_SOURCE, as_text, check_size

_CARD_LABEL = re.compile(r"product|accelerator|(gpu|npu|chip)[._-]?(type|name|model)|/gpu$")
_SLICE_LABEL = re.compile(r"partition-size$|mig\.config$")


def in_manifests(documents: list[Any], outer: Launch, host: Mapping[str, str]) -> Iterator[Launch]:
    objects = [item for each in documents for item in each.get("items") or [each]]
    config_maps = {
        each["metadata"]["name"]: each.get("data") or {}
        for each in objects
        if each.get("kind") == "ConfigMap"
    }
    for each in objects:
        for pod in _pods(each):
            for container in pod["containers"]:
                names = (each.get("metadata") or {}).get("name"), container.get("name")
                variables, notes = _environment(container, config_maps, host)
                words = [*(container.get("command") or ()), *(container.get("args") or ())]
                device = _card(pod, container)
                if "-SHARED" in (device or ""):
                    notes += ("The card is time-sliced, and is planned as if it were this pod's.",)
                launch = attrs.evolve(
                    outer,
                    name="/".join(dict.fromkeys(map(str, filter(None, names)))),
                    variables=variables,
                    device=device,
                    cards=_granted(container),
                    files=_mounted_files(pod, container, config_maps),
                    notes=notes,
                )
                words = [_filled(as_text(word), variables) for word in words]
                yield from in_container(as_text(container.get("image")), words, launch, host)


def _pods(node: Any) -> Iterator[Any]:
    if isinstance(node, dict) and isinstance(node.get("containers"), list):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _pods(child)


def _filled(text: str, variables: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        value = variables.get(found[1], unresolved(f"$({found[1]})")) if found[1] else "$"
        check_size(value * text.count("$("), "a container's variable", LARGEST_SOURCE)
        return value

    # A lower-case name in brackets is more likely a command for the container's shell.
    return re.sub(r"\$\$|\$\(([A-Z_][\w.-]*)\)", replace, text)


def _environment(
    container: Mapping[str, Any], config_maps: Mapping[str, Any], host: Mapping[str, str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """What the cluster would supply comes from the user's own environment, if that has it."""
    variables: dict[str, str] = {}
    notes = []
    for source in container.get("envFrom") or ():
        name = (source.get("configMapRef") or {}).get("name")
        if name and name not in config_maps:
            notes.append(left_out(f"the ConfigMap {name}"))
        for key, value in config_maps.get(name or "", {}).items():
            variables[source.get("prefix", "") + key] = as_text(value)
    for entry in container.get("env") or ():
        name = entry["name"]
        if "valueFrom" in entry:
            reference = entry["valueFrom"].get("configMapKeyRef") or {}
            value = config_maps.get(reference.get("name", ""), {}).get(reference.get("key", ""))
            variables[name] = as_text(value or host.get(name, unresolved(f"${name}")))
        else:
            variables[name] = _filled(as_text(entry.get("value")), variables)
    return variables, tuple(notes)


def _granted(container: Mapping[str, Any]) -> int | None:
    limits = (container.get("resources") or {}).get("limits") or {}
    # A device plugin names its resource after the kind of card, or after its platform and chip.
    platforms = "|".join({re.escape(card.platform) for card in list_cards()})
    resource = re.compile(rf"/(gpu|npu|({platforms})\d\w*)$", re.IGNORECASE)
    counts = (as_count(as_text(n)) for name, n in limits.items() if resource.search(name))
    return next(counts, None)


def _card(pod: Mapping[str, Any], container: Mapping[str, Any]) -> str | None:
    """Several, if the pod may run on any of them. A slice of a card is not that card."""
    limits = (container.get("resources") or {}).get("limits") or {}
    if part := next((name for name in limits if "/mig-" in name), None):
        return str(part)
    labels = [(key, [value]) for key, value in (pod.get("nodeSelector") or {}).items()]
    affinity = (pod.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    for term in required.get("nodeSelectorTerms") or ():
        chosen = (each for each in term.get("matchExpressions") or () if each["operator"] == "In")
        labels += [(each["key"], each["values"]) for each in chosen]
    slices = (
        as_text(each) for key, values in labels if _SLICE_LABEL.search(key) for each in values
    )
    if size := next((each for each in slices if each != "all-disabled"), None):
        return f"mig-{size.removeprefix('all-')}"
    names = [
        as_text(value)
        for key, values in labels
        for value in values
        if _CARD_LABEL.search(key) and as_text(value) not in ("true", "false")
    ]
    known = [name for name in names if cards_named(name)]
    return ",".join(dict.fromkeys(known or names)) or None


def _mounted_files(
    pod: Mapping[str, Any], container: Mapping[str, Any], config_maps: Mapping[str, Any]
) -> dict[str, str]:
    volumes = {
        volume["name"]: config_maps.get((volume.get("configMap") or {}).get("name", ""), {})
        for volume in pod.get("volumes") or ()
    }
    files = {}
    for mount in container.get("volumeMounts") or ():
        for key, text in volumes.get(mount["name"], {}).items():
            if "subPath" not in mount:
                files[f"{mount['mountPath'].rstrip('/')}/{key}"] = as_text(text)
            elif mount["subPath"] == key:
                files[mount["mountPath"]] = as_text(text)
    return files
