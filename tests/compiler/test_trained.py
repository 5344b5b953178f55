"""A number that an update may replace cannot slip into the code as a literal."""

import numpy as np
import pytest
from tvm import tirx

from tensorkiln.compiler.ir.trained import Trained, without_marks


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: 3 - 2 * n + 1,
        lambda n: -n // 2,
        lambda n: 100 // n,
        lambda n: (n << 4) >> 1,
        lambda n: np.int64(3) * n,
        lambda n: n + np.int32(3),
        lambda n: np.maximum(n, 0),
    ],
)
def test_integer_arithmetic_keeps_it_replaceable(formula):
    assert formula(Trained(7)) == Trained(int(formula(7)))


@pytest.mark.parametrize(
    "use",
    [
        bool,
        float,
        range,
        lambda n: n < 0,
        lambda n: max(n, 0),
        lambda n: n / 2,
        lambda n: 0.5 * n,
        lambda n: np.float32(0.5) * n,
        lambda n: np.int64(0) < n,
        lambda n: n % 2,
    ],
)
def test_any_other_use_fails(use):
    with pytest.raises(TypeError):
        use(Trained(7))


def test_a_shortcut_for_one_value_is_not_taken():
    assert Trained(0) != 0


def test_tir_does_not_fold_it():
    x, literals = tirx.Var("x", "int32"), []

    def noted(literal):
        literals.append(literal.value)
        return literal

    without_marks((x - Trained(0)) * Trained(1), noted)
    assert literals == [0, 1]
