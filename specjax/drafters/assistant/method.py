"""How an assistant is recognised and put together."""

from specjax.drafters.assistant.config import AssistantConfig, is_assistant, parse_assistant
from specjax.drafters.assistant.drafter import AssistantDrafter
from specjax.drafters.assistant.network import AssistantModel
from specjax.drafters.method import Method

METHOD = Method(
    "assistant",
    "a Gemma 4 assistant",
    is_assistant,
    parse_assistant,
    AssistantConfig,
    AssistantModel,
    AssistantDrafter,
    AssistantConfig.fitted_to,
)
