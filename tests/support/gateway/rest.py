"""What the tests of the REST API share."""

import openai

MESSAGES = [{"role": "system", "content": "the mat"}, {"role": "user", "content": "the cat"}]
SEEDED = {"model": "any", "seed": 1, "extra_body": {"ignore_eos": True}}


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
