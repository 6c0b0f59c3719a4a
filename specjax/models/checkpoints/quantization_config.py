"""Reads a `quantization_config`. A variant that we do not read is refused by name."""

import re

from specjax.kernels.quantised import Kind, Scheme
from specjax.models.checkpoints.naming import plain_name
from specjax.models.config import Storage, read_size, require_setting
from specjax.utils.files import Json

WHOLE = 2**30  # as the size of a tile: all rows, or all inputs
_COMPRESSED = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"


def _require(given: Json, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        require_setting(
            f"quantization_config.{key}", given.get(key) if values or given.get(key) else None, values
        )


def _tile(given: Json, key: str, default: object = None) -> tuple[int, int]:
    tile = given.get(key, default) or (WHOLE, WHOLE)
    if len(tile) != 2 or not all(type(size) is int and size > 0 for size in tile):
        raise ValueError(f"{key} must be two positive integers")
    return tile[0], tile[1]


def _group(given: Json) -> tuple[int, int]:
    size = WHOLE if given.get("group_size") == -1 else read_size(given, "group_size", 128)
    if size % 8:
        require_setting("quantization_config.group_size", size, (32, 64, 128, "another multiple of 8"))
    return 1, size


def _fp8(given: Json) -> Storage:
    _require(given, expert_dtype=("fp8",), fmt=("e4m3",))
    tile = _tile(given, "weight_block_size", (128, 128))
    return Storage("fp8", Scheme("fp8", tile[1]), (tile,))


def _mxfp4(given: Json) -> Storage:
    return Storage("mxfp4", Scheme("fp4", 32, "float8_e8m0fnu"), ((1, 32),), (r"(?!.*\.experts\.)",))


def _gptq(given: Json) -> Storage:
    layouts = "gptq", "gptq_v2"
    _require(given, checkpoint_format=layouts, format=layouts, pack_dtype=("int32",))
    _require(given, is_marlin_format=(), rotation=(), adapter=())
    groups = [given, *(given | own for own in (given.get("dynamic") or {}).values() if own)]
    for each in groups:
        _require(each, bits=(4, 8), sym=(True,) if read_size(each, "bits") == 8 else (True, False))
        is_static = each.get("static_groups") or (each.get("meta") or {}).get("static_groups")
        if _group(each)[1] != WHOLE and not is_static:  # act-order then scatters each group's inputs
            _require(each, desc_act=(False,))
    kind: Kind = "int4" if given["bits"] == 4 else "int8"
    skipped = tuple(x.removeprefix("-:") for x in given.get("dynamic") or () if x.startswith("-:"))
    layout = given.get("checkpoint_format") or given.get("format") or "gptq"
    scheme = Scheme(kind, _group(given)[1], "float16", kind == "int4")
    return Storage(layout, scheme, tuple(map(_group, groups)), skipped)


def _awq(given: Json) -> Storage:
    gemm = "gemm", "GEMM"
    _require(given, bits=(4,), version=gemm, format=gemm, checkpoint_format=gemm, zero_point=(True,))
    _require(given, rotation=(), adapter=())
    return Storage("awq", Scheme("int4", _group(given)[1], "float16", True), (_group(given),))


def _compressed_tensors(given: Json) -> Storage:
    _require(given, format=_COMPRESSED, transform_config=(), moe_sparsity_config=())
    sparsity = (given.get("sparsity_config") or {}).get("format")
    require_setting("quantization_config.sparsity_config.format", sparsity, ("dense",))
    schemes, tiles = [], []
    for group in given["config_groups"].values():
        _require(group, format=(*_COMPRESSED, "dense"))
        if not (weights := group.get("weights")):
            continue
        bits, is_float = read_size(weights, "num_bits"), weights.get("type") == "float"
        _require(weights, type=("int", "float"), num_bits=(8,) if is_float else (4, 8))
        _require(weights, strategy=("tensor", "channel", "group", "block"))
        _require(
            weights, actorder=(False, "weight", "static"), symmetric=(True,) if bits == 8 else (True, False)
        )
        tile = _group(weights) if weights.get("group_size") else _tile(weights, "block_structure")
        kind: Kind = "fp8" if is_float else "int4" if bits == 4 else "int8"
        schemes.append(Scheme(kind, tile[1], "bfloat16", not weights.get("symmetric", True)))
        tiles.append(tile)
    if not schemes:
        raise ValueError("config_groups quantises no weights")
    # The largest, for planning. It has zero points only if all do.
    scheme = max(schemes, key=lambda x: (x.bits, not x.has_zeros))
    return Storage("compressed-tensors", scheme, tuple(tiles))


_READERS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
}


def _pattern(module: str) -> str:
    """Of a module that is named as left out, with all that it holds."""
    if module.startswith("re:"):
        return module.removeprefix("re:")
    name = plain_name(f"{module}.") or "?"
    return rf"(.*\.)?{re.escape(name.removesuffix('.'))}\b".replace(r"\*", ".*")


def read_storage(given: Json) -> Storage:
    require_setting("quantization_config.quant_method", given.get("quant_method") or "", tuple(_READERS))
    _require(given, kv_cache_scheme=())
    storage = _READERS[given["quant_method"]](given)
    named = [
        x for key in ("ignore", "ignored_layers", "modules_to_not_convert") for x in given.get(key) or ()
    ]
    storage = storage._replace(left_out=(*storage.left_out, r".*(embed_|lm_head)", *map(_pattern, named)))
    storage.scheme_of("")  # its patterns must compile
    return storage
