"""OAuth for HTTP servers, through the SDK: client credentials, `turnwire mcp login`, or each user's own sign-in."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import httpx2
from mcp.client.oauth import (
    AuthContext,
    AuthorizationRequiredError,
    BearerAuth,
    Challenge,
    ClientCredentialsAuth,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthStore,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)
from platformdirs import user_data_path

from turnwire_server.store.credentials import Account, Credentials
from turnwire_server.tools.mcp.settings import McpServerSettings, OAuthSettings
from turnwire_server.tools.mcp.user import User
from turnwire_server.util.errors import conflict

_USER = "local"
_SDK_ADVICE = re.compile(r"\. [^.]*ServerSettings.*")


async def authentication(settings: McpServerSettings, user: User | None) -> httpx2.Auth | None:
    """What gets, sends and refreshes a server's tokens. None if it has none. It never opens a browser."""
    if user and user.credential and user.credential.token:
        return BearerAuth(partial(_stored_token, user), allow_insecure_http=settings.allow_http)
    if user:
        return SignIn(settings, user.account, user.credentials).auth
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


async def _stored_token(user: User) -> str:
    """For each request, so that a connection that outlasts a credential cannot send it."""
    if (credential := await user.credentials.current(user.account)) and credential.token:
        return credential.token
    raise AuthorizationRequiredError


def explain(error: OAuthError) -> str:
    """The cause in words, and what to do if the SDK's advice names its own arguments."""
    if isinstance(error, PreRegistrationRequiredError):
        return f"{error.issuer} registers no clients by itself; register one, and set oauth.client_id"
    if error.reason == "insecure_server_url":
        return "tokens are sent only over HTTPS, or to this machine, unless a per_user server has allow_http"
    details = [each for each in (error.error_code, error.description) if each and each not in str(error)]
    return ": ".join([_SDK_ADVICE.sub("", str(error)), *details])[:1000]


class Login:
    """A person's sign-in to one server. Its tokens are in a file that only this user can read."""

    def __init__(self, settings: McpServerSettings) -> None:
        self._settings = settings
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
        port = self._oauth.callback_port
        redirect_uri = f"http://localhost:{port}/callback" if port else None
        return _app(self._settings, self._store, issuer, redirect_uri).auth(self._url, user_id=_USER)


class SignIn:
    """One user's sign-in to one server. All of it is in the database, so any replica can finish it, or refresh."""

    def __init__(
        self, settings: McpServerSettings, account: Account, credentials: Credentials, callback_url: str = ""
    ) -> None:
        oauth = settings.oauth or OAuthSettings()
        # Each issuer has an address of its own, so that one cannot be sent the codes of another.
        place = quote(account.server, safe="") if oauth.client_id else "{issuer_hash}"
        redirect_uri = f"{callback_url}/{place}" if callback_url.startswith("http") else None
        self._app = _app(settings, _AccountStore(credentials, account), oauth.issuer, redirect_uri)
        self._redact = settings.redact
        self.auth = self._app.auth(settings.full_url, user_id=_USER)

    async def is_offered(self, challenge_json: str) -> bool:
        if challenge_json and Challenge.model_validate_json(challenge_json).resource_metadata_url:
            return True
        try:
            await self.auth.discover()
        except OAuthError:
            return False
        return True

    async def start(self, challenge_json: str | None, browser_id: str) -> tuple[str, str]:
        """The issuer's page, and the `state` that will come back with its answer."""
        challenge = Challenge.model_validate_json(challenge_json) if challenge_json else None
        if challenge and challenge.server_url != self.auth.server_url:
            challenge = None  # The config has changed since.
        with self._as_refusal():
            request = await self.auth.start_authorization(challenge, session_id=browser_id)
        return request.url, request.state

    async def finish(self, callback_url: str, browser_id: str) -> None:
        with self._as_refusal():
            await self._app.finish_authorization(callback_url, user_id=_USER, session_id=browser_id)

    async def revoke(self) -> None:
        with self._as_refusal():
            await self.auth.delete_tokens()

    @contextmanager
    def _as_refusal(self) -> Iterator[None]:
        try:
            yield
        except OAuthError as error:
            reason = "SIGN_IN_DECLINED" if error.reason == "access_denied" else "SIGN_IN_FAILED"
            raise conflict(reason, self._redact(explain(error))) from None


class _AccountStore:
    """What the SDK takes for a store, over one account's rows."""

    def __init__(self, credentials: Credentials, account: Account) -> None:
        self._credentials = credentials
        self._account = account

    async def get(self, key: StoreKey, /) -> str | None:
        return await self._credentials.get(self._account, str(key))

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        return await self._credentials.compare_and_set(self._account, str(key), expected, value, ttl)


def _app(settings: McpServerSettings, store: OAuthStore, issuer: str | None, redirect_uri: str | None) -> OAuthApp:
    oauth = settings.oauth or OAuthSettings()
    client = None
    if oauth.client_id and issuer:
        client = RegisteredClient(issuer=issuer, client_id=oauth.client_id, client_secret=_secret(oauth))
    server = ServerSettings(
        client=client,
        issuer=oauth.issuer,
        scopes=oauth.scopes,
        redirect_uri=redirect_uri,
        allow_fixed_redirect_uri=bool(redirect_uri) and "{" not in str(redirect_uri),
        allow_insecure_http=settings.allow_http,
    )
    return OAuthApp(
        "Turnwire",
        store=store,
        client_metadata_url=oauth.client_metadata_url,
        server_settings={settings.full_url: server},
    )


def _secret(oauth: OAuthSettings) -> str | None:
    return oauth.client_secret.get_secret_value() if oauth.client_secret else None
