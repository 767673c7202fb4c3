"""The REST API against its own OpenAPI description."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [4, pytest.param(150, marks=pytest.mark.full)])
def test_no_input_gives_a_500_or_a_reply_that_the_spec_lacks(
    examples, server, services, tiny, tmp_path
):
    short = services.attention(
        tiny.gguf, [services.expert(tiny.gguf)], "--context", 96, "--device", "cpu"
    )
    url = services.gateway(short.address).address
    checks = [f"{what}_conformance" for what in ("status_code", "content_type", "response_schema")]
    options = f"--checks=not_a_server_error,{','.join(checks)} --max-examples={examples} --seed=1"
    options += " --phases=fuzzing --suppress-health-check=all"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]

    done = subprocess.run(
        [*command, *options.split()], capture_output=True, text=True, cwd=tmp_path
    )

    assert done.returncode == 0, done.stdout[-6000:]
    assert "/v1/messages/count_tokens" in httpx.get(f"{url}/docs", trust_env=False).text
