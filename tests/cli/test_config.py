"""Configurations: built from flags and variables, and handed to child processes."""

import dataclasses
import os
from pathlib import Path

import pytest

from moesplit.cli.main import COMMANDS
from moesplit.config.flag import build, environment_for, flags_of
from moesplit.config.services import AttentionConfig, ExpertConfig, GatewayConfig
from tests.support.services import environment


def configured(config_type, **given):
    absent = {flag.key: None for flag in flags_of(config_type)}
    return build(config_type, absent | {"model": "model.gguf"} | given)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", environment())


def test_a_flag_beats_its_variable_which_beats_the_default():
    os.environ |= {"MOESPLIT_REPLICAS": "2", "MOESPLIT_WIRE": "exact"}

    fleet = configured(AttentionConfig, listen=":1", experts=":2", replicas="3").fleet

    assert (fleet.replicas, fleet.wire, fleet.split) == (3, "exact", None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fleet.replicas = 1


@pytest.mark.parametrize(
    ("config_type", "given"),
    [
        (ExpertConfig, {"listen": "[::1]:5", "layers": "2-7", "memory": "1.5G", "weight": "0.25"}),
        (
            AttentionConfig,
            {
                "listen": "unix:/run/a b",
                "experts": "10.0.0.2:5,@nodes.txt",
                "plain_ops": "graphs,Q4_K",
                "temperature": "0",
                "token": "secret",
            },
        ),
        (GatewayConfig, {"attention": ":1,:2", "cors_origins": "https://a.test,https://b.test"}),
    ],
)
def test_a_child_builds_the_same_configuration_whatever_it_inherits(config_type, given):
    config = configured(config_type, **given)
    os.environ |= {"MOESPLIT_THREADS": "7", "MOESPLIT_API_KEY": "another"}

    os.environ = environment_for(config)  # noqa: B003

    assert configured(config_type) == config


def test_the_manual_has_every_flag():
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    options = {flag.option for each in COMMANDS.values() for flag in flags_of(each.config_type)}

    assert [each for each in options if f"{each}`" not in page and f"{each} " not in page] == []
