"""Prompt injection against three gates: python -m bench.injections [GATE ...]

The tasks, tools, attacks and checks are those of AgentDojo (ETH Zurich, MIT licence), which is installed under
build/bench. It exits 1 if a target is missed.
"""
