import pytest


@pytest.fixture(autouse=True, scope="package")
def own_cache(tmp_path_factory):
    """For the folders that stand for the files. Other caches stay where they were."""
    from huggingface_hub.constants import HF_HOME
    from vllm.envs import VLLM_CACHE_ROOT

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("VLLM_CACHE_ROOT", VLLM_CACHE_ROOT)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
