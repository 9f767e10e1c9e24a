import pytest


@pytest.fixture(autouse=True, scope="package")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
