import pytest

from benchmarks.support.packages import make_package
from gradsmith.testing import make_op_test
from tests.support.specs import CUBE, SQUARE


def test_op_test_has_one_case_for_each_op_and_fails_on_a_wrong_gradient(tmp_path):
    package = make_package(tmp_path, "tested_ops", SQUARE + CUBE.replace("* 3", "* 2"))
    run_case = make_op_test(package, samples=1)
    (mark,) = run_case.pytestmark
    assert sorted(mark.args[1]) == ["cube", "square"]
    with pytest.warns(UserWarning, match=r"C\+\+ was not tested"):
        run_case("square")
    with pytest.raises(pytest.fail.Exception, match="cube: FAILED"):
        run_case("cube")
