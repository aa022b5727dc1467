import pytest

from tests.models import save_dense, tiny_model
from tests.quantize.tiny import with_outliers


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Gives a family's tiny dense folder, made once."""
    folders = {}

    def make(family="llama", **config):
        key = family, *config.items()
        if key not in folders:
            model = with_outliers(tiny_model(family, **config))
            folders[key] = save_dense(model, tmp_path_factory.mktemp(family))
        return folders[key]

    return make
