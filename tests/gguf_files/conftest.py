import pytest


@pytest.fixture(autouse=True, scope="package")
def own_cache(tmp_path_factory):
    """For the folders that stand for the files. Hugging Face's cache stays where it was."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
