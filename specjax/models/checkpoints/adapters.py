"""A LoRA adapter (Hu et al., 2021) as PEFT saves it, merged into its base model's tensors as they load."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from specjax.models.checkpoints.fingerprints import fingerprint, version_of
from specjax.models.checkpoints.formats import FLOATS, Computed, Source, Tensor, tensors_in
from specjax.models.checkpoints.hub import ADAPTER_CONFIG, TOKENIZERS, ModelFiles
from specjax.models.checkpoints.naming import MERGE, plain_name
from specjax.models.config import EMBEDDING, OUTPUT, ModelConfig, Storage
from specjax.models.families import FAMILIES
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json, digest
from specjax.utils.values import COUNT, checked_number

_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA, change the base's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# Settings that we read, that only training needs, or that the tensors tell. Any other must be off.
_KNOWN = re.compile(
    "base_model_name_or_path|revision|r|lora_alpha|(rank|alpha)_pattern|use_rslora|ensure_weight_tying"
    "|lora_dropout|inference_mode|auto_mapping|peft_version|megatron_core|qalora_group_size"
    "|(runtime|eva|corda|astra|lora_ga|loftq)_config"
    "|(target|exclude)_modules|layers_(to_transform|pattern)|modules_to_save|bias|fan_in_fan_out"
)
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def model_files(name: str) -> ModelFiles:
    files = ModelFiles(name)
    return AdaptedFiles(files) if files.is_adapter else files


class AdaptedFiles(ModelFiles):
    """The base model's files, under an adapter's."""

    def __init__(self, own: ModelFiles) -> None:
        self._own, self._settings = own, own.read_json(ADAPTER_CONFIG) or {}
        if not isinstance(base := self._settings.get("base_model_name_or_path"), str) or not base:
            raise SpecjaxError(f"{ADAPTER_CONFIG} names no base model; set base_model_name_or_path in it")
        for key, value in ({"peft_type": None} | self._settings).items():
            if value not in _ALLOWED[key] if key in _ALLOWED else value and not _KNOWN.fullmatch(key):
                raise SpecjaxError(f"the adapter's setting {key:.80}={value!r:.80} is not supported; {MERGE}")
        revision = not os.path.isdir(os.path.expanduser(base)) and self._settings.get("revision")
        try:
            super().__init__(f"{base}@{revision}" if revision else base)
            if self.is_adapter or not (self.folder / "config.json").exists():
                raise SpecjaxError("it is not a whole model; name one in base_model_name_or_path")
        except SpecjaxError as error:
            raise SpecjaxError(f"its base model {base!r}: {error}") from None

    def small_files(self) -> dict[str, Path]:
        """A tokenizer of its own is not mixed with the base's."""
        own = {
            x: path for x, path in self._own.small_files().items() if x not in ("config.json", ADAPTER_CONFIG)
        }
        base = super().small_files()
        kept = base.keys() & ("config.json", "generation_config.json") if own.keys() & TOKENIZERS else base
        return {name: base[name] for name in kept} | own

    def revision(self) -> str:
        return digest([fingerprint(self._settings, self._own.weight_files()), super().revision()])

    def adapted(self, storage: Storage) -> Storage:
        """The matrices that it changes are widened."""
        names = (plain_name(key) or "" for key, _ in tensors_in(self._own.weight_files()[0]))
        patterns = sorted({rf".*\b{re.escape(x[1])}$" for x in map(_FACTOR.fullmatch, names) if x})
        return storage._replace(left_out=(*storage.left_out, *patterns))

    def adapter(self, config: ModelConfig) -> "Adapter":
        return Adapter(self._settings, self._own.weight_files()[0], config)


class Adapter:
    """It gives what PEFT computes with the adapter on, even where that unties an output layer."""

    def __init__(self, settings: Json, path: Path, config: ModelConfig) -> None:
        self._settings, self._config, self.identity = settings, config, [settings, version_of(path)]
        self._factors: dict[str, dict[str, Tensor]] = {}
        self._whole: dict[str, Tensor] = {}  # biases, embeddings and `modules_to_save`
        for key, tensor in tensors_in(path):
            if (name := plain_name(key)) is None:
                continue
            if tensor.dtype not in FLOATS:
                raise SpecjaxError(f"the adapter's {key!r} is {tensor.dtype}; save it in a float type")
            if found := _FACTOR.fullmatch(name):
                self._factors.setdefault(found[1] + ".weight", {})[found[2] or found[3]] = tensor
            else:
                self._whole[name] = tensor
        if not self._factors and not self._whole:
            raise SpecjaxError(f"{path.name} holds no weights of a text model; save the adapter again")

    def merged(self, base: dict[str, Source]) -> dict[str, Source]:
        sources, views = dict(base), FAMILIES[self._config.family].views
        touched = self._whole.keys() | self._factors.keys()
        embedding = next((name for name in base if EMBEDDING in views(name, self._config)), None)
        if self._config.tied and embedding and touched & {embedding, OUTPUT}:
            saved = self._whole.get(embedding)
            shared = saved if saved and ".base_layer." in saved.key else base[embedding]
            if OUTPUT in touched or not self._settings.get("ensure_weight_tying"):
                sources.setdefault(OUTPUT, replace(shared, key=OUTPUT))
            else:
                sources.pop(OUTPUT, None)
        for name in sorted(touched - sources.keys()):
            raise SpecjaxError(
                f"the base has no place for the adapter's {name!r}; check the base, or {MERGE}"
            )
        for name, tensor in self._whole.items():
            _require_fit(name, tensor.shape, sources[name])
            sources[name] = replace(tensor, key=str(sources[name].key))
        return sources | {name: self._sum(name, sources[name], x) for name, x in self._factors.items()}

    def _sum(self, name: str, base: Source, factors: dict[str, Tensor]) -> Computed:
        if len(factors) < 2 or any(len(x.shape) != 2 for x in factors.values()):
            raise SpecjaxError(f"the adapter lacks a matrix A or B for {name!r}; save it again")
        down, up = factors["A"], factors["B"]
        module = down.key.removeprefix("base_model.model.").rpartition(".lora_")[0]
        rank = checked_number("the adapter's r", self._setting("r", "rank_pattern", module), COUNT)
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        alpha = checked_number("the adapter's lora_alpha", alpha, (False, -1e30, 1e30))
        if (down.shape[0], up.shape[1]) != (rank, rank):
            cause = f"the adapter's matrices for {name!r} are {down.shape} and {up.shape}, not of rank {rank}"
            raise SpecjaxError(f"{cause}; check r and rank_pattern in {ADAPTER_CONFIG}")
        scale = np.float32(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))
        # PEFT goes by the kind of layer, whatever fan_in_fan_out says.
        is_transposed = "lora_embedding" in down.key or (self._config.family == "gpt2" and name != OUTPUT)
        _require_fit(name, (up.shape[0], down.shape[1])[:: -1 if is_transposed else 1], base)

        def matrix(_: object) -> np.ndarray:
            a, b = down.mapped().astype(np.float32) * scale, up.mapped().astype(np.float32)
            total = a.T @ b.T if is_transposed else b @ a
            return np.add(total, base.widened(np.asarray), out=total)

        return Computed(base.shape, matrix, base.key)

    def _setting(self, key: str, patterns: str, module: str) -> object:
        """The first pattern that matches the end of the module's name overrules it."""
        try:
            given = (self._settings.get(patterns) or {}).items()
            found = [value for pattern, value in given if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (re.error, AttributeError) as error:
            raise SpecjaxError(f"{patterns} is not valid ({brief(error)}); mend {ADAPTER_CONFIG}") from None
        return found[0] if found else self._settings.get(key, 8)


def _require_fit(name: str, shape: tuple[int, ...], base: Source) -> None:
    if shape != base.shape:
        cause = f"the adapter's {name!r} has shape {shape}, and the base's {base.shape}"
        raise SpecjaxError(f"{cause}; check the base, or if tokens were added, {MERGE}")
