"""Gemma 4's assistant."""

from specjax.drafters.assistant.config import AssistantConfig
from specjax.drafters.assistant.drafter import AssistantDrafter
from specjax.drafters.assistant.network import AssistantModel
from specjax.drafters.method import Method

METHOD = Method("assistant", "a Gemma 4 assistant", AssistantConfig, AssistantModel, AssistantDrafter)
