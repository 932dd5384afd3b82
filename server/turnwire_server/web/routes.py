"""Every path of the HTTP port but the probes."""

from starlette.routing import BaseRoute

from turnwire_server.rpc.api import Api
from turnwire_server.rpc.auth import Authenticator
from turnwire_server.web.chat.routes import ChatEndpoints
from turnwire_server.web.connect import Connect
from turnwire_server.web.console.routes import Console


def routes(api: Api, authenticator: Authenticator) -> list[BaseRoute]:
    return [
        *Connect(api, authenticator).routes(),
        *ChatEndpoints(api, authenticator).routes(),
        *Console(api, authenticator).routes(),
    ]
