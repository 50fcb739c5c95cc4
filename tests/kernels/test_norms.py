import pytest
import torch

from tests.kernels.inputs import assert_close, column_slice, kernels, normal, reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("width", [8, 576, 2688, 2880, 4096, 5120, 16384])
@pytest.mark.parametrize("with_residual", [False, True])
def test_add_rms_norm(portable, width, with_residual):
    x, weight = column_slice(7, width), normal(width, dtype=torch.float32)
    residual = normal(7, width) if with_residual else None
    expected = reference().add_rms_norm(x.float(), residual, weight, 1e-5)
    for actual, wanted in zip(
        kernels(portable=portable).add_rms_norm(x, residual, weight, 1e-5), expected, strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize("width, group_width", [(4096, 512), (3072, 3072), (8192, 8192), (144, 48)])
@pytest.mark.parametrize("kind", ["gate only", "local", "across ranks"])
def test_gated_norm(portable, width, group_width, kind):
    y, gate = normal(5, width), column_slice(5, width)
    weight = None if kind == "gate only" else normal(width, dtype=torch.float32)
    mean_square = (lambda squares: (squares + 40) / (2 * group_width)) if kind == "across ranks" else None
    arguments = (gate, weight, group_width, 1e-5)
    out = kernels(portable=portable).gated_norm(y, *arguments, column_slice(5, width), mean_square)
    assert_close(out, reference().gated_norm(y.float(), *arguments, None, mean_square))
