"""Servers as people keep them: pasted commands, scripts, compose files, manifests and logs.

Nothing that is read here is executed.
"""

from kvbudget.launches._dry_run import DryRunServer
from kvbudget.launches._launch import Launch
from kvbudget.launches._reading import read_command, read_launches
from kvbudget.launches._server import Server

__all__ = ["DryRunServer", "Launch", "Server", "read_command", "read_launches"]
