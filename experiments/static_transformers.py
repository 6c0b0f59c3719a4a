"""transformers at its fastest on one device: `torch.compile` over a static cache, with random weights."""

import functools
from typing import Any

from experiments.common import REPEATS, best_seconds


class StaticTransformers:
    def __init__(self, config: dict[str, Any], dtype: str, on_gpu: bool) -> None:
        self._config, self._dtype, self._device = config, dtype, "cuda" if on_gpu else "cpu"

    @functools.cached_property
    def _model(self) -> Any:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device(self._device):
            config = AutoConfig.for_model(**self._config)
            return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self._dtype)).eval()

    def pass_seconds(self, rows: int, nodes: int, context: int) -> float:
        """A static cache is read whole, so it gets no more slots than these passes need."""
        import torch
        from transformers import StaticCache

        model, passes = self._model, 8 if self._device == "cuda" else 2
        config, positions = model.config, passes * (1 + REPEATS) * nodes
        cache = StaticCache(config=config, max_cache_len=context + positions)
        shape = rows, config.num_key_value_heads, context, config.head_dim
        torch.compiler.reset()
        forward = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
        with torch.no_grad():
            for layer in range(config.num_hidden_layers):
                cache.update(*torch.zeros((2, *shape), dtype=model.dtype, device=self._device), layer)
            tokens = torch.zeros((rows, nodes), dtype=torch.long, device=self._device)

            def work() -> None:
                for _ in range(passes):
                    tokens.copy_(forward(tokens, past_key_values=cache).logits.argmax(-1))
                tokens.cpu()  # waits for the device

            return best_seconds(work) / passes
