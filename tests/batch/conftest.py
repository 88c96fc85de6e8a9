import pytest

from tests.batch.folders import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
