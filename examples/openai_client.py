"""Chats through the gateway with OpenAI's package: openai_client.py [URL]"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
url = url.rstrip("/").removesuffix("/v1")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("MOESPLIT_API_KEY") or "unused")
model = client.models.list().data[0].id

for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}],
    max_tokens=60,
    temperature=0,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

schema = {
    "type": "object",
    "properties": {"color": {"enum": ["red", "green", "blue"]}},
    "required": ["color"],
    "additionalProperties": False,
}
answer = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "Give the color of the sky, as JSON."}],
    response_format={"type": "json_schema", "json_schema": {"name": "sky", "schema": schema}},
    temperature=0,
)
print(answer.choices[0].message.content)
