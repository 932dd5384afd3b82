"""Stands for your sign-in, which gives each person a token for their company."""

import os
import time

import jwt


def for_staff(company: str) -> str:
    return _signed(company, sub="staff", scope="admin read run")


def for_customer(company: str, name: str) -> str:
    return _signed(company, sub=name, user_key=name, scope="run")


def _signed(company: str, **claims: str) -> str:
    # A week, so that a token outlasts the story. Real ones should last minutes.
    common = {"iss": "assistant", "aud": "turnwire", "tenant": company, "exp": time.time() + 7 * 86400}
    return jwt.encode(common | claims, os.environ["JWT_SECRET"], "HS256")
