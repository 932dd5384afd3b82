"""The config's `[temporal]`."""

import re
from typing import Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from turnwire_server.util.settings import FilePath, Secret, Settings


class TemporalSettings(Settings):
    """Where Temporal is, and how to sign in to it."""

    address: str = "127.0.0.1:7233"
    namespace: str = Field("default", min_length=1)
    task_queue: str = Field("turnwire", min_length=1)
    max_direct_runs: NonNegativeInt = 200
    """How many of one tenant's runs a replica begins by itself at once. Temporal spreads the rest."""
    api_key: Secret | None = None
    tls: bool = False
    """An API key or any of the files below turns it on too."""
    ca: FilePath | None = None
    certificate: FilePath | None = None
    private_key: FilePath | None = None

    @field_validator("address")
    @classmethod
    def _has_host_and_port(cls, address: str) -> str:
        if not re.fullmatch(r"[\w.\-\[\]:]+:\d+", address):
            raise ValueError("write it as HOST:PORT")
        return address

    @model_validator(mode="after")
    def _key_goes_with_certificate(self) -> Self:
        if (self.certificate is None) != (self.private_key is None):
            raise ValueError("give certificate and private_key together")
        return self
