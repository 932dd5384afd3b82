"""The real classes of other frameworks are refused with what to write. test_docs.py runs the how-to's adapters."""

import subprocess

import pytest

pytestmark = pytest.mark.packaging

PROGRAM = '''
from typing import Annotated

import agents, pydantic_ai
from fastapi import Depends, Security
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, InjectedToolCallId, tool as langchain_tool
from sqlalchemy.orm import Session

from turnwire import tool

def refusal(function):
    try:
        tool(function)
    except TypeError as error:
        return str(error)
    raise AssertionError(f"{function} was accepted")

for annotation in (
    Annotated[str, Depends(str)], Annotated[str, Security(str)], Annotated[str, InjectedToolArg],
    Annotated[str, InjectedToolCallId], RunnableConfig, Session,
    pydantic_ai.RunContext[int], agents.RunContextWrapper[int],
):
    def pay(cents: int, user: annotation): ...
    assert "`user`" in refusal(pay) and "context.deps" in refusal(pay), refusal(pay)

def pay(cents: int):
    """Pay."""

for theirs in (langchain_tool(pay), pydantic_ai.Tool(pay), agents.function_tool(pay)):
    assert "Tool.from_schema" in refusal(theirs), refusal(theirs)
'''


def test_their_parameters_and_tools_are_refused_with_advice(python_with_frameworks):
    done = subprocess.run([python_with_frameworks, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
