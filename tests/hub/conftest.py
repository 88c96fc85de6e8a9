import pytest
from click.testing import CliRunner
from huggingface_hub import constants, hf_api

from bonsai_mlx.cli.group import cli
from tests.hub.mock import Hub


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def command(hub, monkeypatch):
    """Point this process at the stand-in, and return a quicker way to run a command."""
    address = hub.variables["HF_ENDPOINT"]
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return lambda line: CliRunner().invoke(cli, line, catch_exceptions=False)
