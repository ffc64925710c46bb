import numpy as np
import pytest

from jaxql import JaxqlError
from jaxql.parsing import is_import_path, parse_int, parse_literal, parse_seeds


@pytest.mark.parametrize("value", ["1e5", "100_000", " 100000 ", 1e5, "100000.0"])
def test_parse_int_accepts_equivalent_notations(value):
    assert parse_int("steps", value) == 100_000


@pytest.mark.parametrize("value", [0, -1, "nan", "inf", 1.5, "many", True, None, 10**400, 2**31])
def test_parse_int_error_names_the_argument(value):
    with pytest.raises(JaxqlError, match=r"^steps must be"):
        parse_int("steps", value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("3", range(3)),
        (":3", range(3)),
        ([0, 1, 2], range(3)),
        (np.arange(3), range(3)),
        ("100:164", range(100, 164)),
        ([7, 2**32 - 1], (7, 2**32 - 1)),
    ],
)
def test_parse_seeds_accepts_counts_ranges_and_sequences(value, expected):
    assert parse_seeds(value) == expected


@pytest.mark.parametrize("value", [0, 10**12, "5:5", "9:3", [2**32], [1, 1], "-1:3", range(10**30)])
def test_parse_seeds_rejects_invalid_values(value):
    with pytest.raises(JaxqlError, match="seed"):
        parse_seeds(value)


@pytest.mark.parametrize(
    ("text", "template", "expected"),
    [
        ("0.5", None, 0.5),
        ("False", None, False),
        ("none", None, None),
        ("[1, [2]]", None, (1, (2,))),
        ("8x8", (4, 4), (8, 8)),
        ("8x8", None, "8x8"),
        ("0.5", "default", "0.5"),
    ],
)
def test_parse_literal_follows_template_type(text, template, expected):
    assert parse_literal("size", text, template) == expected


def test_is_import_path_distinguishes_modules_from_suite_ids():
    assert is_import_path("module:factory")
    assert is_import_path("gymnasium:module:Env-v0")
    assert not is_import_path("gymnasium:Taxi-v4")
    assert not is_import_path("CartPole-v1")
