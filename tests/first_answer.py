"""Does what a new user does: `make serve`, then one question. It needs only the base install."""

import os
import re
import signal
import subprocess
from pathlib import Path

import httpx

COMMAND = ["make", "serve", "ARGS=--port 0 --grpc-port 0"]
QUESTION = {"role": "user", "content": "What is the capital of France?"}

if __name__ == "__main__":
    root = Path(__file__).parents[1]
    with subprocess.Popen(
        COMMAND, cwd=root, stdout=subprocess.PIPE, text=True, process_group=0
    ) as make:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+),", line) for line in make.stdout)), None
            )
            assert ready, "make serve ended before it was ready"
            body = {"messages": [QUESTION], "temperature": 0, "max_tokens": 30}
            reply = httpx.post(
                f"{ready[1]}/chat/completions", json=body, trust_env=False, timeout=300
            )
            answer = reply.json()["choices"][0]["message"]["content"]
            print(answer)
            assert "Paris" in answer
        finally:
            os.killpg(make.pid, signal.SIGTERM)
