import pytest

from support.dali import Samples


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    pytest.importorskip("nvidia.dali")
    return lambda count: Samples(tmp_path_factory.mktemp("samples"), count)
