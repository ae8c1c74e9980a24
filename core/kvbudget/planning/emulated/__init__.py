"""What lies behind ``dry_run``: kept environments, sessions, and an engine's side of it."""

from kvbudget.planning.emulated._contract import Job, ModelFolder, Remark, Runner, Simulation
from kvbudget.planning.emulated._environments import (
    Environment,
    Installer,
    list_environments,
    remove_environment,
)
from kvbudget.planning.emulated._failures import Failure, explain_failure
from kvbudget.planning.emulated._host import Host
from kvbudget.planning.emulated._meter import Meter
from kvbudget.planning.emulated._session import Session

__all__ = [
    "Environment",
    "Failure",
    "Host",
    "Installer",
    "Job",
    "Meter",
    "ModelFolder",
    "Remark",
    "Runner",
    "Session",
    "Simulation",
    "explain_failure",
    "list_environments",
    "remove_environment",
]
