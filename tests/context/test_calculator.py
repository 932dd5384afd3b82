import pytest

from turnwire_server.tools.builtins.calculator import calculate


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("0.1 + 0.2", "0.3"),
        (" (12.5 + 3)\n* 4", "62"),
        ("9007199254740993 * 3", "27021597764222979"),
        ("2^100", "1267650600228229401496703205376"),
        ("-2 ** 2 + 2 ** -1", "-3.5"),
        ("7 × 6 ÷ 4 − 1", "9.5"),
        ("1 / 3", "0.333333333333333"),
        ("17 // 5 + 17 % 5", "5"),
        ("round(2.675, 2) + round(-0.5)", "1.68"),
        ("sqrt(144) + max(1, 2) + factorial(5)", "134"),
        ("round(1000 * (1 + 0.05 / 365) ** 3650, 2)", "1648.66"),
        ("round(pi, 4)", "3.1416"),
        ("1e3", "1000"),
    ],
)
def test_answers(expression, answer):
    output = calculate(expression).output
    assert (output.content[0].text, output.is_error) == (answer, False)


@pytest.mark.parametrize(
    ("cause", "expressions"),
    [
        ("division by zero", ["1/0", "0 ** -1", "1 % 0"]),
        ("too large", ["9**9**9**9", "1e999999999", "1e-999999999", "1e" + "9" * 30, "10**999 * 10**999"]),
        ("too large", ["factorial(10**9)", "round(1, 10**9)", "exp(700) * exp(700)", "factorial(999)"]),
        ("no value", ["sqrt(-1)", "(-8) ** 0.5", "factorial(1.5)"]),
        ("arguments", ["sqrt()", "max(1)"]),
        ("use only", ["", "__import__('os')", "().__class__", "'a' * 9", "[1] * 9", "1 << 99", "lambda: 1", "x"]),
        ("use only", ["True + 1", "1j", "1,000 + 1", "max(*[1])", "max(1, 2, key=abs)", "삼 + 사"]),
        ("Cannot calculate", ["1\0", "(" * 499 + "1" + ")" * 499, "-" * 999 + "1"]),
        ("longer than", ["1+" * 600 + "1"]),
    ],
)
def test_refusals_name_the_cause(cause, expressions):
    for expression in expressions:
        output = calculate(expression).output
        assert output.is_error and cause in output.content[0].text, expression
