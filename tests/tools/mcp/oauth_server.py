"""An MCP server that is its own OAuth issuer, on the SDK's server side, which checks PKCE, secrets and redirects."""

import asyncio
import secrets
import socket
import time
from contextlib import asynccontextmanager

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

ROBOT = {"client_id": "robot", "client_secret": "the-robots-secret"}


class Issuer:
    """Its user consents at once, unless `declines` or it `asks_who` they are. A refresh token works only once."""

    def __init__(self, origin):
        self.origin, self.url = origin, f"{origin}/mcp"
        self.clients, self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}, {}
        self.grants = []
        self.declines = self.asks_who = False
        self.issued = {}
        """By token, whose it is or was."""
        self._authorizing = {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        if not self.asks_who:
            return self._consent(client, params, None)
        self._authorizing[params.state] = (client, params)
        return f"{self.origin}/login?state={params.state}"

    async def login_page(self, request):
        state, name = request.query_params["state"], request.query_params.get("name")
        if name:
            return RedirectResponse(self._consent(*self._authorizing.pop(state), name))
        fields = f'<input type="hidden" name="state" value="{state}"><input name="name" aria-label="Name">'
        return HTMLResponse(f"<form>{fields}<button>Allow</button></form>")

    def _consent(self, client, params, subject):
        answer = {"error": "access_denied"} if self.declines else {"code": secrets.token_hex()}
        if code := answer.get("code"):
            asked = params.model_dump(exclude={"state", "scopes"}) | {"subject": subject}
            self.codes[code] = AuthorizationCode(
                code=code, scopes=["read"], expires_at=time.time() + 600, client_id=client.client_id, **asked
            )
        return construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue("code", client.client_id, code.subject)

    async def load_refresh_token(self, client, token):
        return self.refresh_tokens.pop(token, None)

    async def exchange_refresh_token(self, client, token, scopes):
        return self.issue("refresh", client.client_id, token.subject)

    async def load_access_token(self, token):
        return self.access_tokens.get(token)

    async def revoke_token(self, token):
        self.access_tokens.clear()
        self.refresh_tokens.clear()

    def issue(self, grant, client_id, subject=None):
        self.grants.append(grant)
        access, refresh = secrets.token_hex(), None if grant == "client" else secrets.token_hex()
        fields = {"client_id": client_id, "scopes": ["read"], "subject": subject}
        self.access_tokens[access] = AccessToken(token=access, resource=self.url, **fields)
        if refresh:
            self.refresh_tokens[refresh] = RefreshToken(token=refresh, **fields)
        self.issued |= dict.fromkeys(filter(None, (access, refresh)), subject)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope="read")

    def with_client_credentials(self, application):
        """The SDK's token endpoint lacks this grant."""

        async def front(scope, receive, send):
            if scope.get("path") != "/token":
                return await application(scope, receive, send)
            request = Request(scope, receive)
            body, form = await request.body(), await request.form()

            async def replay():
                return {"type": "http.request", "body": body}

            if form["grant_type"] != "client_credentials":
                return await application(scope, replay, send)
            if all(form.get(key) == value for key, value in ROBOT.items()):
                response = JSONResponse(self.issue("client", "robot").model_dump(exclude_none=True))
            else:
                refusal = {"error": "invalid_client", "error_description": f"wrong: {form.get('client_secret')}"}
                response = JSONResponse(refusal, 401)
            return await response(scope, receive, send)

        return front


@asynccontextmanager
async def oauth_server():
    listener = socket.create_server(("127.0.0.1", 0))
    issuer = Issuer(f"http://127.0.0.1:{listener.getsockname()[1]}")
    settings = AuthSettings(
        issuer_url=issuer.origin,
        resource_server_url=issuer.url,
        validate_token_resource=True,
        required_scopes=["read"],
        client_registration_options=ClientRegistrationOptions(enabled=True, default_scopes=["read"]),
        revocation_options=RevocationOptions(enabled=True),
    )
    tools = MCPServer("guarded", auth_server_provider=issuer, auth=settings, log_level="CRITICAL")

    @tools.tool()
    def whoami() -> str:
        return get_access_token().subject or get_access_token().client_id

    issuer.tools = tools
    tools.custom_route("/login", ["GET"])(issuer.login_page)
    async with serving(issuer.with_client_credentials(tools.streamable_http_app(json_response=True)), listener):
        yield issuer


@asynccontextmanager
async def serving(application, listener):
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
