"""Installs that compile the kernels. CI checks the wheel, with first_answer.py."""

import sys

import pytest

from tests.first_answer import ROOT, check_install
from tests.support.programs import output_of

pytestmark = [pytest.mark.full, pytest.mark.real_model, pytest.mark.timeout(1200)]


def test_the_sdist_serves_a_model(tmp_path):
    build = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    output_of(sys.executable, "-c", build, tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")

    check_install(sdist)


def test_a_git_url_serves_a_model():
    if not (ROOT / ".git").exists() or output_of("git", "status", "--porcelain", cwd=ROOT):
        pytest.skip("needs a clone with everything committed, since it installs the last commit")

    check_install(f"git+{ROOT.as_uri()}")
