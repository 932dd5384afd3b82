"""Every path of the HTTP port but the probes."""

from starlette.routing import BaseRoute

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.chat.routes import ChatEndpoints
from turnwire_server.api.http.connect import Connect
from turnwire_server.api.http.console.routes import Console


def routes(api: Api, authenticator: Authenticator) -> list[BaseRoute]:
    return [
        *Connect(api, authenticator).routes(),
        *ChatEndpoints(api, authenticator).routes(),
        *Console(api, authenticator).routes(),
    ]
