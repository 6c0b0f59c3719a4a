"""Which sampling settings a batch pays for. Each adds work to a round if any row has it."""

from specjax.engine.request import Request

Sampling = frozenset[tuple[str, float]]  # names, with usual values
GREEDY: Sampling = frozenset()


def sampling_of(request: Request) -> Sampling:
    settings = request.settings
    is_sampled = settings.get("temperature", 0) > 0
    is_used = {
        ("temperature", 1.0): is_sampled,
        ("top_k", 50): is_sampled and settings.get("top_k", 0) > 0,
        ("top_p", 0.9): is_sampled and settings.get("top_p", 1) < 1,
        ("repetition_penalty", 1.1): settings.get("repetition_penalty", 1) != 1,
    }
    return frozenset(filter(is_used.get, is_used))
