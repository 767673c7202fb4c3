"""Other programs that tests run."""

import os
import shutil
import subprocess
import sys

import pytest


def program(name):
    """Where `make` installed it, or else on PATH. Without it, the test skips."""
    search = os.pathsep.join([f"{sys.prefix}/bin", f"{sys.prefix}/tools/bin", os.environ["PATH"]])
    return shutil.which(name, path=search) or pytest.skip(f"needs {name}")


def output_of(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
