import anthropic
import pytest

from tests.support.gateway.rest import connect
from tests.support.gateway.scripted import info_for, scripted
from tests.support.models.tiny import TEMPLATE
from tests.support.services import Services

# It shows reasoning, and its calls are Qwen3-Coder's.
AGENT_TEMPLATE = (
    "{# <function= <parameter= #}{{ tools | tojson if tools }}{{ reasoning_effort }}"
    + TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    + "{% if enable_thinking is not false %}<think>{% endif %}{# </think> #}"
)


@pytest.fixture(scope="session")
def _agent_model():
    with Services() as services, scripted(services, [], info=info_for(AGENT_TEMPLATE)) as service:
        service.url = services.gateway(service.address).address
        service.openai = connect(service.url)
        service.anthropic = anthropic.Anthropic(base_url=service.url, api_key="none", max_retries=0)
        yield service


@pytest.fixture
def agent_model(_agent_model):
    """A scripted model behind a gateway, with both vendors' clients."""
    _agent_model.say("</think>ok")
    return _agent_model
