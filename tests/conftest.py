import os
from functools import cache

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDITLEDGER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """base("llama") is the folder of a tiny random model."""

    @cache
    def folder(family, **options):
        import tiny

        return tiny.save(tmp_path_factory.mktemp(family), family, **options)

    return folder


@pytest.fixture
def lab(tmp_path, base):
    from lab import Lab

    return Lab(tmp_path / "my workspace", base("llama"))
