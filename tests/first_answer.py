"""Does what a new user does, up to one answer. It needs only the base install.

Without an argument that is `make serve`. With a wheel, an sdist or a git URL, it is `pip install`
into a new environment outside the checkout, and `moesplit serve` from there.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FREE_PORTS = "--port 0 --grpc-port 0"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
MAX_INSTALL_BYTES = 300e6


def check_answer(command, folder):
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, text=True, process_group=0
    ) as server:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+),", line) for line in server.stdout)), None
            )
            assert ready, "the server ended before it was ready"
            body = {"messages": [QUESTION], "temperature": 0, "max_tokens": 30}
            reply = httpx.post(
                f"{ready[1]}/chat/completions", json=body, trust_env=False, timeout=300
            )
            answer = reply.json()["choices"][0]["message"]["content"]
            print(answer)
            assert "Paris" in answer
            assert "<script" in httpx.get(ready[1].removesuffix("v1"), trust_env=False).text
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def check_files(site):
    packages = PROJECT["tool"]["scikit-build"]["wheel"]["packages"]
    sources = [file for package in packages for file in (ROOT / package).rglob("*.*")]
    expected = [
        *(file.relative_to(ROOT) for file in sources if file.suffix not in (".pyc", ".so")),
        *(file.relative_to(ROOT / "protos") for file in (ROOT / "protos").rglob("*.proto")),
        *(f"{package}/py.typed" for package in packages),
        "moesplit/_kernels.abi3.so",
    ]
    missing = [str(file) for file in expected if not (site / file).exists()]
    assert not missing, f"the install lacks {missing}"

    (about,) = site.glob("moesplit-*.dist-info")
    assert "Tag: cp311-abi3-" in (about / "WHEEL").read_text()
    assert "Apache License" in (about / "licenses/LICENSE").read_text()
    assert not (site / "torch").exists()
    size = sum(file.stat().st_size for file in site.rglob("*") if file.is_file())
    print(f"The environment's packages take {size / 1e6:.0f} MB.")
    assert size < MAX_INSTALL_BYTES


def check_install(package, python=sys.executable):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "venv", folder], check=True)
        pip, moesplit = (f"{folder}/bin/{program}" for program in ("pip", "moesplit"))
        subprocess.run([pip, "install", "--disable-pip-version-check", "-q", package], check=True)
        check_files(next(Path(folder).glob("lib/*/site-packages")))
        version = subprocess.check_output([moesplit, "--version"], cwd=folder, text=True)
        assert version == f"moesplit {PROJECT['project']['version']}\n"
        check_answer([moesplit, "serve", MODEL, *FREE_PORTS.split()], folder)


if __name__ == "__main__":
    if sys.argv[1:]:
        check_install(*sys.argv[1:])
    else:
        check_answer(["make", "serve", f"ARGS={FREE_PORTS}"], ROOT)
