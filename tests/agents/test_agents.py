"""Each agent finishes a task of several calls, and finds each prompt's start in the cache."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.tool_formats import QWEN_CODER
from moesplit import InferenceClient
from moesplit.v1 import inference_pb2 as pb
from tests.support.gateway.formats import source_of
from tests.support.gateway.scripted import info_for, scripted, text_of
from tests.support.services import Services

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

AGENTS = Path(sys.prefix) / "agents"
TASK = "Plan the trip to Bergen."
PLAN = 'Gate 4, "aisle", é\n' * 20
DONE = "The trip is planned."
CONTEXT = 1 << 17


def call(name, **arguments):
    return QWEN_CODER.write([(name, arguments)])


def without_wrapper(written):
    """As quantised models slip."""
    return written.removeprefix("<tool_call>\n")


class Model:
    """It says its steps in turn. A real attention service tells how much of a prompt is cached."""

    def __init__(self, engine, salt):
        self.steps = []
        self.turns = []
        self._engine = engine
        self._salt = salt

    def answer(self, request):
        prompt = text_of(request.prompt)
        usage = pb.Usage(prompt_tokens=10, completion_tokens=5)
        output = "Trip"
        is_title = "title" in prompt[:700].lower()
        if TASK in prompt and not is_title:
            *_, last = self._engine.generate(
                list(request.prompt), max_tokens=1, cache_salt=self._salt
            )
            usage = last.usage
            step = min(len(self.turns), len(self.steps) - 1)
            output = f"Thought {step}.\n</think>\n\n{self.steps[step]}"
            self.turns.append(SimpleNamespace(prompt=prompt, usage=usage))
        return [output[at : at + 4] for at in range(0, len(output), 4)], usage


@pytest.fixture(scope="module")
def stack(shared, tiny_model):
    if not (AGENTS / "node_modules").is_dir():
        pytest.skip("needs the coding agents; `make test-full` installs them")
    tiny = tiny_model(num_hidden_layers=1, max_position_embeddings=CONTEXT)
    info = info_for(source_of("Qwen3.5-4B", shared), ["<|im_start|>", "<|im_end|>"])
    info.context_tokens = CONTEXT
    with Services() as services, scripted(services, [], info=info) as service:
        _, address = services.serve(tiny.gguf, "--device", "cpu", "--context", CONTEXT)
        with InferenceClient(address) as engine:
            url = services.gateway(service.address).address
            yield SimpleNamespace(service=service, engine=engine, url=url)


@pytest.fixture
def agent(stack, tmp_path):
    model = Model(stack.engine, str(tmp_path))
    stack.service.answer = model.answer
    home = tmp_path / "home"
    work = tmp_path / "work"
    home.mkdir()
    work.mkdir()
    folders = ["node/bin", "node_modules/.bin", "aider/bin"]
    environment = {
        "HOME": home,
        "PWD": work,
        "PATH": os.pathsep.join([*(str(AGENTS / each) for each in folders), os.defpath]),
        # Whatever an agent would send elsewhere ends at the gateway, which is no proxy.
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], stack.url),
        "NO_PROXY": "127.0.0.1,localhost",
    }

    def run(*command, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=work,
            env={name: str(value) for name, value in (environment | variables).items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return SimpleNamespace(model=model, run=run, home=home, work=work, url=stack.url)


def check(agent, printed, keeps_thoughts=True, rewrites_prompt=False):
    turns = agent.model.turns
    assert DONE in printed
    assert (agent.work / "plan.txt").read_text() == PLAN
    assert len(turns) == len(agent.model.steps)
    shares = [now.usage.cached_tokens / then.usage.prompt_tokens for then, now in pairwise(turns)]
    print(f"{turns[0].usage.prompt_tokens} tokens, of which cached: {min(shares):.1%}")
    for share, (then, now) in zip(shares, pairwise(turns), strict=True):
        kept = next((i for i, c in enumerate(then.prompt) if now.prompt[i] != c), len(then.prompt))
        assert share >= 0.95 * (kept / len(then.prompt) if rewrites_prompt else 1)
    if keeps_thoughts:
        assert all(f"Thought {step}." in turns[-1].prompt for step in range(len(turns) - 1))
        assert all(now.prompt.startswith(then.prompt) for then, now in pairwise(turns))


def last_result(agent):
    return agent.model.turns[-1].prompt.rpartition("<tool_response>")[2]


def codex(agent, *settings):
    provider = f'{{name="local", base_url="{agent.url}/v1", wire_api="responses"}}'
    settings += (f"model_providers.local={provider}", 'model_provider="local"')
    settings += ("analytics.enabled=false", "check_for_update_on_startup=false")
    options = [word for setting in settings for word in ("-c", setting)]
    access = "--skip-git-repo-check", "--sandbox", "danger-full-access"
    return agent.run("codex", "exec", *access, *options, TASK)


def test_codex(agent):
    agent.model.steps = [
        call("exec_command", cmd=f"cat > plan.txt <<'END'\n{PLAN}END"),
        without_wrapper(call("exec_command", cmd="wc -l plan.txt")),
        "Checking." + call("Exec_Command", cmd="head -1 plan.txt"),
        DONE,
    ]

    check(agent, codex(agent, 'model="local"'))
    assert "Gate 4" in last_result(agent)


def test_codex_searches_for_a_tool_and_patches_a_file(agent):
    """It offers these two tools only for models in its catalogue."""
    added = "".join(f"+{line}\n" for line in PLAN.splitlines())
    agent.model.steps = [
        call("apply_patch", input=f"*** Begin Patch\n*** Add File: plan.txt\n{added}*** End Patch"),
        call("tool_search", query="book a seat"),
        call("mcp__rail__book_seat", city="Bergen"),
        DONE,
    ]
    script = Path(__file__).with_name("rail_mcp.py")
    server = f'{{command="{sys.executable}", args=["{script}"], required=true}}'

    check(agent, codex(agent, 'model="gpt-5.5"', f"mcp_servers.rail={server}"))
    assert "book_seat" not in agent.model.turns[0].prompt
    assert "Booked to Bergen" in last_result(agent)


def test_claude_code(agent):
    plan = str(agent.work / "plan.txt")
    agent.model.steps = [
        call("Write", file_path=plan, content=PLAN),
        without_wrapper(call("Read", file_path=plan)),
        "Checking." + call("bash", command="head -1 plan.txt"),
        DONE,
    ]

    printed = agent.run(
        *("claude", "--print", TASK, "--allowedTools", "Write,Read,Bash"),
        ANTHROPIC_BASE_URL=agent.url,
        ANTHROPIC_API_KEY="key",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
        SHELL="/bin/bash",
    )

    check(agent, printed)
    assert "Gate 4" in last_result(agent)


def test_opencode(agent):
    plan = str(agent.work / "plan.txt")
    agent.model.steps = [
        call("write", filePath=plan, content=PLAN),
        without_wrapper(call("read", filePath=plan)),
        "Checking." + call("Bash", command="head -1 plan.txt", description="Shows it"),
        DONE,
    ]
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{agent.url}/v1"},
        "models": {"any": {}},
    }
    settings = {"provider": {"local": provider}, "model": "local/any", "autoupdate": False}
    (agent.work / "opencode.json").write_text(json.dumps(settings))

    printed = agent.run("opencode", "run", TASK, OPENCODE_DISABLE_MODELS_FETCH=1)

    check(agent, printed)
    assert "Gate 4" in last_result(agent)


def test_aider(agent):
    """It has no tool calls. It edits, and runs a test, until that passes."""

    def edit(old, new):
        return f"plan.txt\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n"

    (agent.work / "plan.txt").write_text("empty\n")
    agent.model.steps = [
        edit("empty\n", "draft\n"),
        edit("draft\n", "Gate 3\n"),
        edit("Gate 3\n", PLAN) + DONE,
    ]
    switches = "git check-update analytics show-model-warnings pretty auto-lint show-release-notes"

    printed = agent.run(
        *("aider", "plan.txt", "--message", TASK, "--model", "openai/any", "--edit-format", "diff"),
        *("--yes-always", "--auto-test", "--test-cmd", "grep aisle plan.txt"),
        *(f"--no-{switch}" for switch in switches.split()),
        OPENAI_API_BASE=f"{agent.url}/v1",
        OPENAI_API_KEY="key",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )

    # On each turn it replaces the file's text, and moves its rules to the last message.
    check(agent, printed, keeps_thoughts=False, rewrites_prompt=True)


def node(agent, script, *arguments):
    """From beside the packages, since that is where Node.js looks for them."""
    return agent.run("node", shutil.copy(Path(__file__).with_name(script), AGENTS), *arguments)


@pytest.mark.parametrize("provider", ["chat", "responses", "stateless", "anthropic"])
def test_the_ai_sdk(provider, agent):
    agent.model.steps = [
        call("write", path="plan.txt", content="draft"),
        without_wrapper(call("write", path="plan.txt", content=PLAN)),
        "Checking." + call("Read", path="plan.txt"),
        DONE,
    ]

    printed = node(agent, "ai_sdk.js", provider, agent.url, TASK)

    check(agent, printed, keeps_thoughts=provider != "chat")  # which sends none back
    assert "Gate 4" in last_result(agent)


def test_the_stream_helper_of_openai_6_survives_a_keep_alive(agent, stack):
    usage = pb.Usage(prompt_tokens=1)
    stack.service.answer = lambda _: (["</think>Gate", 7.0, " 4", ""], usage)

    seen = json.loads(node(agent, "stream_helper.js", agent.url))

    assert seen["types"].count("response.in_progress") > 1
    assert seen["text"] == "Gate 4"
