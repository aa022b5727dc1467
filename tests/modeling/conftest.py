import pytest

from tests.modeling.folders import FORMATS
from tests.models import quantize_folder, save_dense, tiny_model


@pytest.fixture(scope="module", autouse=True)
def exact_arithmetic():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTDOCK_KERNEL", "cpu-exact")
        yield


@pytest.fixture(scope="package")
def dense(tmp_path_factory):
    model = tiny_model(hidden_size=256, num_key_value_heads=4, attention_bias=True)
    return save_dense(model, tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="package")
def folders(dense, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    return {
        target: quantize_folder(dense, root / target, target, **each)
        for target, each in FORMATS.items()
    }
