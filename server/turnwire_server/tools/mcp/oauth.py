"""OAuth for HTTP servers, through the SDK: client credentials, or the tokens that `turnwire mcp login` has stored."""

from collections.abc import Awaitable, Callable

import httpx2
from mcp.client.oauth import (
    AuthContext,
    ClientCredentialsAuth,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)
from platformdirs import user_data_path

from turnwire_server.tools.mcp.settings import McpServerSettings, OAuthSettings

_USER = "local"


async def authentication(settings: McpServerSettings) -> httpx2.Auth | None:
    """What gets, sends and refreshes a server's tokens. None if it has none. It never opens a browser."""
    oauth = settings.oauth or OAuthSettings()
    if oauth.uses_client_credentials:
        return ClientCredentialsAuth(
            settings.full_url,
            issuer=str(oauth.issuer),
            client_id=str(oauth.client_id),
            client_secret=_secret(oauth),
            scopes=oauth.scopes or (),
        )
    return await Login(settings).resume() if settings.can_log_in else None


def explain(error: OAuthError) -> str:
    """The cause in words, and what to do if the SDK's advice names its own arguments."""
    if isinstance(error, PreRegistrationRequiredError):
        return f"{error.issuer} registers no clients by itself; register one, and set oauth.client_id and callback_port"
    if error.reason == "insecure_server_url":
        return "tokens are sent only over HTTPS, or to this machine"
    details = [each for each in (error.error_code, error.description) if each and each not in str(error)]
    return ": ".join([str(error), *details])[:1000]


class Login:
    """A person's sign-in to one server. Its tokens are in a file that only this user can read."""

    def __init__(self, settings: McpServerSettings) -> None:
        self._url = settings.full_url
        self._oauth = settings.oauth or OAuthSettings()
        self.folder = self._oauth.token_folder or user_data_path("turnwire", appauthor=False) / "mcp-tokens"
        self._store = FileOAuthStore(self.folder, encryption_key=None)

    async def sign_in(self, open_url: Callable[[str], Awaitable[object]] | None) -> None:
        """Runs the browser flow. Without `open_url`, the SDK opens the system's browser and prints the address."""
        issuer = self._oauth.issuer
        if self._oauth.client_id and not issuer:
            issuer = (await self._auth(None).discover()).authorization_server.issuer
        await authorize_in_browser(self._auth(issuer), open_url=open_url)

    async def resume(self) -> UserAuth | None:
        """The stored sign-in, if there is one. It stays with the issuer that the person signed in to."""
        if not self.folder.is_dir():
            return None  # Opening the store would create it, and most servers need none.
        context = AuthContext(server_url=self._url, user_id=_USER, account=None)
        stored = await self._store.get(StoreKey(kind="tokens", context=context))
        tokens = StoredTokens.model_validate_json(stored).tokens if stored else None
        return self._auth(self._oauth.issuer or tokens.authorization_server.issuer) if tokens else None

    def _auth(self, issuer: str | None) -> UserAuth:
        oauth = self._oauth
        client = None
        if oauth.client_id and issuer:
            client = RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=_secret(oauth))
        settings = ServerSettings(
            client=client,
            issuer=oauth.issuer,
            scopes=oauth.scopes,
            redirect_uri=f"http://localhost:{oauth.callback_port}/callback" if oauth.callback_port else None,
            allow_fixed_redirect_uri=bool(oauth.callback_port),
        )
        app = OAuthApp("Turnwire", store=self._store, server_settings={self._url: settings})
        return app.auth(self._url, user_id=_USER)


def _secret(oauth: OAuthSettings) -> str | None:
    return oauth.client_secret.get_secret_value() if oauth.client_secret else None
