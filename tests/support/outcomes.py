import re


def assert_outcome(outcome, kind, match=""):
    """A source gave no output, but this kind of outcome, and its reason has these words."""
    assert isinstance(outcome, kind) and re.search(match, outcome.why), outcome
