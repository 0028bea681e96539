import pytest

from tests.support.processes import launch


@pytest.fixture(scope="session")
def on_two_ranks(demo, tmp_path_factory):
    """An unbroken run of `demo`."""
    folder = tmp_path_factory.mktemp("two")
    launch(*demo, f"hydra.run.dir={folder}", ranks=2)
    return folder
