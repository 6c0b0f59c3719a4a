"""A rollout engine for tunix, the JAX library of post-training. docs/guides/rollouts.md shows its use."""

import functools
import logging
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int

from specjax.api.decoder import Decoder
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import checked_number

try:
    from tunix.rl.common import compute_per_token_logps
    from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput
except ModuleNotFoundError as error:
    raise SpecjaxError(f"{error.name} is not installed; see docs/guides/rollouts.md for tunix") from None

log = logging.getLogger(__name__)

_LARGE_GAP = 0.1  # nats a token
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
# From the names of tunix's Llama 3, Qwen 2 and dense Qwen 3 to their checkpoints'.
_NAMES = {
    r"embedder\.input_embedding": _EMBEDDING,
    r"final_norm\.w": "model.norm.weight",
    r"lm_head\.w": _OUTPUT,
    r"(layers\.\d+)\.attn\.([qkvo]_proj|[qk]_norm)\.w": r"model.\1.self_attn.\2.weight",
    r"(layers\.\d+)\.attn\.([qkv])_bias": r"model.\1.self_attn.\2_proj.bias",
    r"(layers\.\d+\.mlp\.(gate|up|down)_proj)\.kernel": r"model.\1.weight",
    r"(layers\.\d+\.(input|post_attention)_layernorm)\.w": r"model.\1.weight",
}


class SpecjaxRollout(BaseRollout):
    """Give `functools.partial(SpecjaxRollout, decoder=...)` as a cluster's `rollout_engine`.

    `decoder` is loaded from the actor's checkpoint. An actor with LoRA also needs `lora_alpha`, as it was
    given to qwix. tunix supplies the other arguments.
    """

    def __init__(
        self,
        *,
        decoder: Decoder,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        rollout_config: RolloutConfig,
        mesh: object = None,  # the decoder has its own
        lora_alpha: float | None = None,
    ) -> None:
        self.decoder, self._actor, self._tokenizer = decoder, rollout_actor, tokenizer
        self._config, self._calls, self._is_synced = rollout_config, 0, False
        self._latest: tuple[list[int], list[int]] | None = None  # a prompt and its answer
        actor = _flat(nnx.state(rollout_actor, nnx.Param))
        if any(map(_is_lora, actor)):
            if lora_alpha is None:
                raise SpecjaxError("the actor has LoRA weights; give lora_alpha, the alpha that qwix got")
            lora_alpha = checked_number("lora_alpha", lora_alpha, (False, 1e-30, 1e30))
        ours = {name: x.shape for name, x in decoder.weights.items()}
        is_stored_twice = _OUTPUT in ours and "lm_head.w" not in actor
        self._convert = jax.jit(lambda x: _as_in_checkpoint(x, lora_alpha or 0, is_stored_twice))
        its = {name: x.shape for name, x in jax.eval_shape(self._convert, actor).items()}
        for name in sorted(ours.keys() | its.keys()):
            if ours.get(name) != its.get(name):
                raise SpecjaxError(
                    f"the actor and the decoder differ in {name}; load both from one checkpoint"
                )
        temperature = rollout_config.temperature or 1.0  # as tunix's loss takes it
        self._token_logprobs = jax.jit(functools.partial(decoder.token_logprobs, temperature=temperature))

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """`params` may be the LoRA weights alone, which are merged into the actor's others."""
        actor, given = _flat(nnx.state(self._actor, nnx.Param)), _flat(params)
        changed = {re.sub("_lora_[ab]$", "", name) for name in given} if self._is_synced else actor.keys()
        needed = {
            name: x for name, x in (actor | given).items() if re.sub("_lora_[ab]$", "", name) in changed
        }
        with jax.transfer_guard("allow"):  # tunix forbids transfers as it syncs on a CPU
            self.decoder = self.decoder.using(weights=self._convert(needed))
            self._is_synced = True
            if self._latest and (gap := self._gap(*self._latest)) > _LARGE_GAP:
                log.warning(
                    "The actor's log-probabilities are %.2f from the decoder's, so rollouts are off-policy; "
                    "check lora_alpha, and that tunix's model has the checkpoint's rotary embedding",
                    gap,
                )

    def _gap(self, prompt: list[int], answer: list[int]) -> float:
        config, pad = self._config, self.pad_id()
        answer = [token for token in answer if token != pad][: config.max_tokens_to_generate]
        left = np.array([[pad] * (config.max_prompt_length - len(prompt)) + prompt])
        right = np.array([answer + [pad] * (config.max_tokens_to_generate - len(answer))])
        its = compute_per_token_logps(*nnx.split(self._actor), left, right, pad_id=pad, eos_id=self.eos_id())
        (ours,) = self.decoder.score([prompt], [answer])
        return abs(np.asarray(its, np.float32)[0, : len(answer)] - ours).sum() / max(len(answer), 1)

    def _synced(self) -> Decoder:
        """tunix restores the actor after it has made the rollout, and does not sync before a first step."""
        if not self._is_synced:
            self.update_params(nnx.state(self._actor, nnx.Param))
        return self.decoder

    def generate(self, prompts: list[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        """An answer's tokens include its end token. `kwargs` are options of `Decoder.generate`."""
        config, seed = rollout_config, rollout_config.seed
        texts = [self._encoded(prompt, config.max_prompt_length) for prompt in prompts]
        if seed is not None:  # tunix gives the same one at every step, but noise must never be reused
            seed = jax.random.fold_in(
                seed if isinstance(seed, jax.Array) else jax.random.key(seed), self._calls
            )
        self._calls += 1
        options = {
            "max_new_tokens": config.max_tokens_to_generate,
            "temperature": config.temperature,
            "top_k": max(config.top_k or 0, 0),
            "top_p": config.top_p or 1.0,
            "seed": seed,
            "eos_token_ids": config.eos_tokens or [self.eos_id()],
            "use_generation_config": False,
            "separate_reasoning": False,
        }
        options |= {"logprobs": 0, "logprobs_mode": "processed"} if config.return_logprobs else {}
        results = self._synced().generate(texts, **options | kwargs)
        self._latest = texts[0], results[0].tokens
        padded = [[self.pad_id()] * (config.max_prompt_length - len(text)) + text for text in texts]
        return RolloutOutput(
            text=[
                self._tokenizer.decode(x.tokens[: -1 if x.finish_reason == "eos" else None]) for x in results
            ],
            logits=None,
            tokens=[np.array(x.tokens, np.int32) for x in results],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=[np.array(x.logprobs, np.float32) for x in results] if config.return_logprobs else None,
        )

    def _encoded(self, prompt: str, longest: int) -> list[int]:
        """As tunix's own rollouts have it, with one start token."""
        start = self._tokenizer.bos_id()
        ids = self._tokenizer.dedup_bos_ids([start] * bool(start) + self._tokenizer.encode(prompt))
        if len(ids) > longest:
            raise ContextError(f"a prompt has {len(ids):,} tokens; raise max_prompt_length from {longest:,}")
        if self.pad_id() in ids:
            raise SpecjaxError(
                "a prompt has the pad token, which tunix would hide from the actor; "
                "set the tokenizer's pad_token to one that no prompt has"
            )
        return ids

    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "B P"], completion_tokens: Int[Array, "B C"]
    ) -> Float32[Array, "B C"]:
        """After the temperature, like those of tunix's loss. Padding gets 0."""
        tokens, longest = np.concatenate([prompt_tokens, completion_tokens], 1), prompt_tokens.shape[1]
        is_padding = tokens == self.pad_id()
        order = np.argsort(is_padding, 1, kind="stable")  # padding goes to the right
        packed = np.take_along_axis(np.where(is_padding, -1, tokens), order, 1)
        found = np.pad(self._token_logprobs(self._synced().weights, packed), ((0, 0), (1, 0)))
        return jnp.asarray(np.take_along_axis(found, np.argsort(order, 1), 1)[:, longest:])

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, tunix would take the weights for shared, and never send new ones."""


def _flat(state: nnx.State) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _is_lora(name: str) -> bool:
    return name.endswith(("_lora_a", "_lora_b"))


def _as_in_checkpoint(actor: dict[str, Array], alpha: float, is_stored_twice: bool) -> dict[str, Array]:
    """tunix keeps a projection as [inputs, outputs], with an axis for the heads.

    A checkpoint may store a tied embedding as its output layer too.
    """
    weights = {}
    for name, weight in actor.items():
        if _is_lora(name):
            continue
        if not (rule := next((x for x in _NAMES if re.fullmatch(x, name)), None)):
            raise SpecjaxError(
                f"the actor's weight {name!r} is not known; "
                "use tunix's Llama 3, Qwen 2 or dense Qwen 3, unquantised"
            )
        if f"{name}_lora_a" in actor:
            down, up = (actor[f"{name}_lora_{half}"].astype(jnp.float32) for half in "ab")
            weight += alpha / len(up) * jnp.tensordot(down, up, 1, precision="highest").reshape(weight.shape)
        if weight.ndim > 1 and "embedder" not in name:
            weight = weight.reshape((-1, weight.shape[-1]) if "o_proj" in name else (len(weight), -1)).T
        weights[re.sub(rule, _NAMES[rule], name)] = weight
    return weights | ({_OUTPUT: weights[_EMBEDDING]} if is_stored_twice and _EMBEDDING in weights else {})
