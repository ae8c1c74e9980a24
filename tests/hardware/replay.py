"""A recorded card, played again on the fake."""

import json
from unittest.mock import patch

import attrs

import kvbudget
from kvbudget_fake import FakeDevice
from kvbudget_fake._driver.ledger import Account
from tests.backends.operations import STREAMS
from tests.backends.recordings import fake_for, first_difference
from tests.backends.workloads import PAGE, profile_spike, profiles_beside, raw_costs

TERMS = ("method", "weights_bytes", "transient_bytes", "non_torch_bytes", "consumed_bytes")


def twin(card):
    return FakeDevice(
        card["at_start"]["total_bytes"],
        allocator=card["backend"],
        context_bytes=card["at_start"]["total_bytes"] - card["at_start"]["free_bytes"],
        page_bytes=PAGE,
    )


def recorded_terms(card):
    return {
        name: _terms(kvbudget.Profile.from_json(json.dumps(profile)))
        for name, profile in card["profiles"].items()
    }


def replayed_terms(card):
    fake = twin(card)
    profiles = {"spike": profile_spike(fake)}
    if "neighbour_left" in card["profiles"]:
        beside = profiles_beside(_Neighbour(fake.neighbour()), fake)
        profiles["neighbour_grew"], profiles["neighbour_left"] = beside
    return {name: _terms(profile) for name, profile in profiles.items()}


def raw_overcharges(card):
    """Each series of raw sizes, with what the fake has charged beyond the card after each."""
    for series in card["raw"]:
        replayed = raw_costs(twin(card), series["sizes"])
        yield series["sizes"], [a - b for a, b in zip(replayed, series["falls"], strict=True)]


def allocator_difference(card, run):
    """Replay with the addresses that the driver gave, since older torch breaks ties by them."""
    release = tuple(map(int, card["torch"].split(".")[:2]))
    older = card["backend"] == "cuda" and release < (2, 14)
    run = run | {"room_bytes": run["room_bytes"] - card["unallocatable_bytes"]}
    fake = fake_for(run, tie_break="address") if older else fake_for(run)
    addresses, made_up = iter(run["segment_addresses"]), Account.addresses

    def given(account, nbytes):
        return next(addresses, None) or made_up(account, nbytes)

    with patch.object(Account, "addresses", given):
        return first_difference(run, _WithGeneratorState(fake) if older else fake)


def _terms(profile):
    available = kvbudget.kv_budget(profile, utilization=0.9).available_bytes
    return {name: getattr(profile, name) for name in TERMS} | {"available_bytes": available}


@attrs.define
class _Neighbour:
    process: FakeDevice

    def take(self, nbytes):
        self.process.malloc(nbytes)

    def leave(self):
        self.process.close()


@attrs.define
class _WithGeneratorState:
    """While any graph lives, torch 2.11 keeps a seed and an offset on the capture's stream."""

    fake: FakeDevice
    graphs: int = 0
    state: list = attrs.field(factory=list)

    def __getattr__(self, name):
        return getattr(self.fake, name)

    def capture_graph(self, workload):
        if not self.graphs:
            self.fake.empty_cache()
            self.state = [self.fake.allocate(8, stream=STREAMS) for _ in range(2)]
        self.graphs += 1
        return self.fake.capture_graph(workload)

    def release_graph(self, graph):
        self.fake.release_graph(graph)
        self.graphs -= 1
        while self.state and not self.graphs:
            self.fake.release(self.state.pop(0))
