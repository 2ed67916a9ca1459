import pytest

from tests.support import counting_shop


@pytest.fixture
def shop(tmp_path):
    """The names of the algorithms, as `serve` takes them."""
    (tmp_path / "shop.py").write_text(counting_shop.SHOP)
    return {name: f"{tmp_path / 'shop.py'}:{name}" for name in ("home", "home_with_query", "search")}
