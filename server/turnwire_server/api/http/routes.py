"""Every path of the HTTP port but the probes."""

from starlette.routing import BaseRoute

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.chat.routes import ChatEndpoints
from turnwire_server.api.http.connect import connect_routes
from turnwire_server.api.http.console.routes import console_routes


def routes(api: Api, authenticator: Authenticator) -> list[BaseRoute]:
    return [
        *connect_routes(api, authenticator),
        *ChatEndpoints(api, authenticator).routes(),
        *console_routes(api, authenticator),
    ]
