"""A node list, a chat template and a checkpoint's files, as editors and people save them."""

import shutil

import pytest

from attention_service.fleet.membership import Membership
from gateway.prompting import sandbox
from moesplit.cli import convert
from moesplit.config.tools import ConvertConfig
from moesplit.text.text_files import read_template
from tests.support.models.tiny import TEMPLATE

WAYS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n\n\n".encode(),
    "spaces": lambda text: f" \t{text.replace('%}' + chr(10), '%} ' + chr(10))}  \n ".encode(),
}
each_way = pytest.mark.parametrize("save", WAYS.values(), ids=WAYS)


@each_way
def test_a_node_list(save, tmp_path):
    (path := tmp_path / "nodes.txt").write_bytes(save("127.0.0.1:1 \n\n 127.0.0.1:2 # spare\n"))

    assert list(map(str, Membership([f"@{path}"]).addresses())) == ["127.0.0.1:1", "127.0.0.1:2"]


@each_way
def test_a_chat_template(save, tmp_path):
    source = "{% for m in messages %}\n{{ m }}\n\n{% endfor %}\n{% if true %}A: {% endif %}\n"
    (path := tmp_path / "template.jinja").write_bytes(save(source))

    for read in read_template(path), read_template(path, keep_line_numbers=True):
        assert sandbox.render(read, {"messages": ["a", "b"]}) == "a\n\nb\n\nA: "


def test_blanks_that_a_template_ends_its_own_text_with_are_kept(tmp_path):
    (path := tmp_path / "template.jinja").write_text("{{ messages[0] }}\nA: \n")

    assert sandbox.render(read_template(path), {"messages": ["a"]}) == "a\nA: "


@each_way
def test_a_checkpoints_files(save, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / tiny.folder.name)
    assert (folder / "chat_template.jinja").read_text() == TEMPLATE
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(save(path.read_text()))

    convert.run(ConvertConfig(source=str(folder), out=str(tmp_path / "model.gguf"), type="F32"))

    assert (tmp_path / "model.gguf").read_bytes() == tiny.gguf.read_bytes()
