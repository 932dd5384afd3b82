"""Tools that live in callers' processes, behind the Host stream."""

from turnwire_server.tools.hosts.source import Hosts

__all__ = ["Hosts"]
