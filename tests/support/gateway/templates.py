"""The published chat templates, and the prompts that they give."""

from gateway.conversation import Conversation
from gateway.prompting.template import ChatTemplate
from tests.support.gateway.scripted import info_for, text_of

FORMATS = {
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM_4_7",
    "GLM-5.2": "GLM_4_7",
    "Kimi-K2-Instruct": "KIMI",
    "Kimi-K2-Thinking": "KIMI",
    "Qwen-Qwen3-0.6B": "QWEN",
    "Qwen3-Coder": "QWEN_CODER",
    "Qwen3.5-4B": "QWEN_CODER",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DEEPSEEK_R1",
    "deepseek-ai-DeepSeek-V3.1": "DEEPSEEK",
    "DSML": "DEEPSEEK_V3_2",
    "DeepSeek-V4": "DEEPSEEK_V4",
    "MiniMax-M3": "MINIMAX_M3",
    "Kimi-K3": "KIMI_K3",
    "google-gemma-4-31B-it": "GEMMA",
    "ibm-granite-granite-3.3-2B-Instruct": "GRANITE",
    "mistralai-Mistral-Nemo-Instruct-2407": "MISTRAL",
    "openai-gpt-oss-120b": "HARMONY",
}


def prompt_of(source, messages, **options):
    return text_of(ChatTemplate(info_for(source)).render(Conversation(messages, **options)).pieces)
