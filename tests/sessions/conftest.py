import pytest

from support.attention_service import Service
from support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def geometry_model(tmp_path_factory):
    """A config.json alone, with grouped heads whose number is no power of two."""
    folder = tmp_path_factory.mktemp("models") / "geometry"
    return write_tiny_model(folder, tokenizer=False, num_hidden_layers=3, num_attention_heads=6, num_key_value_heads=2)


@pytest.fixture(scope="session")
def service(session_serve, geometry_model):
    """Shared. Tests may leave small sessions open."""
    return Service(session_serve(geometry_model, "--attention-only", "--block-size", 16, "--kv-cache-tokens", 1 << 15))


@pytest.fixture
def start(serve, geometry_model):
    return lambda *flags: serve(
        geometry_model, "--attention-only", "--block-size", 16, "--kv-cache-tokens", 4096, *flags
    )
