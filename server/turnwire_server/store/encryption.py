"""Encrypts with the config's `encryption_key`: AES-256-GCM, bound to the place where a value belongs."""

import secrets
from collections.abc import Sequence

import orjson

_ID_BYTES = 4
_NONCE_BYTES = 12


class Keyring:
    """The first key encrypts, and any of them decrypts. A sealed value begins with its key's id."""

    def __init__(self, keys: Sequence[str]) -> None:
        # The library takes 7 MB, and most servers have no key.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        derived = [HKDF(SHA256(), _ID_BYTES + 32, None, b"turnwire credentials").derive(key.encode()) for key in keys]
        self._ciphers = {each[:_ID_BYTES]: AESGCM(each[_ID_BYTES:]) for each in derived}
        self.ids = list(self._ciphers)

    def seal(self, place: Sequence[str], text: str) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return self.ids[0] + nonce + self._ciphers[self.ids[0]].encrypt(nonce, text.encode(), orjson.dumps(place))

    def unseal(self, place: Sequence[str], sealed: bytes) -> str | None:
        """None if it was sealed with another key or for another place, or has been changed."""
        from cryptography.exceptions import InvalidTag

        key_id, rest = sealed[:_ID_BYTES], sealed[_ID_BYTES:]
        try:
            return self._ciphers[key_id].decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], orjson.dumps(place)).decode()
        except (KeyError, InvalidTag, ValueError):
            return None
