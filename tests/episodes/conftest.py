import pytest


@pytest.fixture
def roomy(model):
    """A chat model whose context holds several turns and the tools' descriptions."""
    return model("gpt2", chat=True, max_position_embeddings=1024)
