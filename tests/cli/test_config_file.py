"""Configuration files, key files, and what users of other servers type."""

import codecs
import re
from pathlib import Path

import pytest

from gateway.keys import Keys
from moesplit import MoesplitError, Security
from moesplit.cli.main import COMMANDS
from moesplit.config import parse
from moesplit.config.file import read_config
from moesplit.config.flag import build, flags_of, names_of
from moesplit.hub.names import HubName
from tests.support.services import run

SAVED = {
    "clean": str.encode,
    "notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "spaces": lambda text: ("\n" + text.replace("\n", " \t\n\n").rstrip("\n")).encode(),
}
as_saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


def configured(command, path, **given):
    kind = COMMANDS[command].config_type
    absent = {flag.key: None for flag in flags_of(kind)}
    return build(kind, absent | given, read_config(path, command, names_of(kind)))


@as_saved
def test_flags_beat_variables_which_beat_the_file(save, tmp_path, monkeypatch):
    path = tmp_path / "serve.toml"
    text = """model = "é.gguf"\nport = 1\ngrpc-port = 2\nreplicas = 3\ncontext = "32k"  # long
kv_type = "q8_0"\naccept-nodes = true\nexperts = ["local", ":5"]\ntop-p = 0.5\n"""
    path.write_bytes(save(text))
    monkeypatch.setenv("MOESPLIT_PORT", "10")
    monkeypatch.setenv("MOESPLIT_GRPC_PORT", "20")

    config = configured("serve", path, port="100")

    assert (config.http.port, config.grpc_port, config.fleet.replicas) == (100, 20, 3)
    assert (config.engine.cache.context, config.engine.cache.kv_type) == (32768, "q8")
    assert (config.model, config.accept_nodes, config.sampling.top_p) == ("é.gguf", True, 0.5)
    assert list(map(str, config.experts)) == ["local", "127.0.0.1:5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("contxt = 5", "'contxt' is not a flag of `moesplit serve`; did you mean context?"),
        ("ctx-size = 5", "here that is --context"),
        ("listen = ':1'", "'listen' is not a flag of `moesplit serve`"),
        ("[serve]\nport = 1", "[serve] is a table"),
        ("port = 1\nhost = 0.0.0.0", "line 2"),
        ("top_k = 1\ntop-k = 2", "has top-k twice"),
        ("model = 'm'\nport = 1.5", "c.toml: port: '1.5' is not a whole number"),
        ("port = 1", "MODEL is required"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)

    with pytest.raises(MoesplitError, match=re.escape(message)):
        configured("serve", tmp_path / "c.toml")


@pytest.mark.parametrize("command", ["serve", "attention", "expert", "gateway"])
def test_the_files_for_systemd_are_valid(command):
    path = Path(__file__).parents[2] / f"operations/systemd/{command}.toml"

    assert configured(command, path).log.log_level == "info"


def test_only_a_switch_is_true_or_false(tmp_path):
    (path := tmp_path / "serve.toml").write_text('model = "m"\napi-key = false')

    with pytest.raises(MoesplitError, match="api-key: is no switch"):
        configured("serve", path)


@as_saved
def test_key_and_token_files_are_read_however_they_were_saved(save, tmp_path):
    keys, tokens = tmp_path / "keys", tmp_path / "tokens"
    lines = "ann @one#1\n# gone @two\nbo:\t@YWI=  # laptop\nann = @three\n@Zm91cg==\n"
    keys.write_bytes(save(lines.replace("@", "long/enough/")))
    tokens.write_bytes(save("new\nold\n"))

    named = Keys("x,y", str(keys))
    security = Security(token_file=str(tokens))

    given = [b"long/enough/" + end for end in (b"one#1", b"two", b"YWI=", b"three")]
    given += b"y", b"ann", b""
    assert list(map(named.name_of, given)) == ["ann", None, "bo", "ann", "key-2", None, None]
    assert named.name_of(b"long/enough/Zm91cg==").startswith("line-")
    assert security.metadata == (("authorization", "Bearer new"),)
    assert [security.accepts(f"Bearer {t}") for t in ("new", "old", "")] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "is empty"),
        ("ann=secret", "line 1: write KEY, or NAME KEY"),
        ("ann 'secret'", "no quotes"),
        ("a secret-secret\nann lee secret", "line 2"),
        ("carol  # revoked", "at least 12 characters"),
        ("secret-secret laptop", "after any name"),
        ("ann sec\u200bret", "U+200B"),
        ("ann secret-secret\nbo secret-secret", "ann and bo have one key"),
    ],
)
def test_an_unclear_key_file_is_refused_without_showing_a_key(text, message, tmp_path):
    (tmp_path / "keys").write_text(text)

    with pytest.raises(MoesplitError, match=re.escape(message)) as caught:
        Keys(None, str(tmp_path / "keys"))
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf.co/org/name:Q4_K_M", "org/name:Q4_K_M"),
        ("hf.co/org/name:latest", "org/name"),
        ("https://huggingface.co/org/name/", "org/name"),
        ("https://huggingface.co/org/name/tree/main", "org/name"),
        ("https://huggingface.co/org/name/blob/v2/Q8/a%2Bb.gguf", "org/name@v2:Q8/a+b.gguf"),
        ("https://hf.co/org/name/resolve/main/m.gguf?download=true", "org/name:m.gguf"),
    ],
)
def test_a_url_on_the_hub_is_a_name(typed, meant):
    assert HubName.parse(typed) == HubName.parse(meant) is not None
    assert HubName.parse("https://other.example/org/name") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve m --ctx-size 8", "--ctx-size is another server's flag; here that is --context"),
        ("serve -hf org/name", "give the model without a flag"),
        ("serve m -ngl 99", "leave it out"),
        ("serve m --kv-typ=q8", "did you mean --kv-type?"),
        ("serve m --config /none.toml", "cannot read /none.toml"),
    ],
)
def test_the_command_points_to_our_flags(arguments, message):
    result = run(*arguments.split())

    assert result.returncode
    assert message in result.stderr


def test_plan_takes_a_services_file_and_a_context(tiny, tmp_path):
    (tmp_path / "c.toml").write_text(f"model = '{tiny.gguf}'\nport = 1\nkv-type = 'q8_0'")

    shown = run(
        "plan", "--context", 300, "--node-rates", "10,100", MOESPLIT_CONFIG=tmp_path / "c.toml"
    ).stdout

    assert "a token in q8" in shown
    assert "context   300 tokens" in shown
    assert parse.tokens("1M") == 1 << 20
