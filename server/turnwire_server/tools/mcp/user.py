"""The user of a `per_user` server, and that server's refusal of them."""

from typing import NamedTuple

from turnwire_server.store.credentials import Account, Credential, Credentials


class User(NamedTuple):
    """Whose a connection is, and the credential that it was made for."""

    account: Account
    credential: Credential | None
    credentials: Credentials


class Unauthorized(NamedTuple):
    """The server did not take the request, for want of a credential of the user's that it accepts."""

    challenge_json: str = ""
