"""The TOML file."""

import pytest
import typer.main

from rankstream import RankstreamError
from rankstream.cli import app
from rankstream.stream.settings import Settings


def parsed(tmp_path, text, *arguments):
    """The options that `serve` would be called with."""
    (file := tmp_path / "rankstream.toml").write_text(text)
    root = typer.main.get_command(app)
    parent = root.make_context("rankstream", ["serve"])
    return root.commands["serve"].make_context("serve", ["a.py", "--config", str(file), *arguments], parent).params


def test_a_flag_comes_before_a_variable_and_that_before_the_file(tmp_path, monkeypatch):
    text = """
    brokers = "file:1"
    prefix = "file"
    redis = "none"
    create-topics = false
    [kafka]
    sasl.username = "file"
    "linger.ms" = 5
    enable.ssl.certificate.verification = true
    [topics]
    tables.stock = "erp.stock"
    audits = "file"
    [serve]
    processes = 4.0
    group = "file"
    cache-mb = 64
    tracing = true
    """
    variables = {"PREFIX": "env", "BROKERS": "env:1", "GROUP": "env", "CACHE_MB": "8", "KAFKA_SASL_USERNAME": "env"}
    for name, value in variables.items():
        monkeypatch.setenv(f"RANKSTREAM_{name}", value)
    options = parsed(tmp_path, text, "--group", "flag")
    assert [options[name] for name in ("processes", "cache_mb", "group", "tracing")] == [4, 8, "flag", True]
    settings = Settings.resolve("flag:1", topic=["audits=flag"], config=tmp_path / "rankstream.toml")
    assert (settings.brokers, settings.prefix, settings.redis, settings.create_topics) == ("flag:1", "env", None, False)
    assert settings.kafka == {"sasl.username": "env", "linger.ms": "5", "enable.ssl.certificate.verification": "true"}
    assert settings.topics == {"tables.stock": "erp.stock", "audits": "flag"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('broker = "a:1"', "unknown key 'broker'; did you mean 'brokers'"),
        ("[serve]\nproceses = 2", "unknown key 'serve.proceses'; did you mean 'processes'"),
        ("[collect]\nwindwo = '1h'", "unknown key 'collect.windwo'"),
        ("[table.load]\nreplase = true", "unknown key 'table.load.replase'"),
        ("[srve]\nprocesses = 2", "unknown key 'srve'; did you mean 'serve'"),
        ("[serve]\nbrokers = 'a:1'", "put it before the first table"),
        ("[serve]\nprocesses = [1, 2]", "takes one value"),
        ("brokers = 9092", "Expected `str | null`, got `int` - at `$.brokers`"),
        ("brokers = a:1", "line 1, column 11"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(RankstreamError) as raised:
        parsed(tmp_path, text)
    assert cause in str(raised.value)


def test_two_roles_cannot_share_a_topic():
    with pytest.raises(RankstreamError, match="the roles requests and audits have the same topic"):
        Settings.resolve(topic=["audits=rank.requests"])
