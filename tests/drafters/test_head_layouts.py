"""Heads' configs, in and out. The keys and names are those of vLLM 0.36, SGLang 1.0 and their trainers."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load

from specjax import SpecjaxError
from specjax.distill.export import write_draft
from specjax.distill.results import load as load_distillation
from specjax.distill.students.registry import choose_student
from specjax.drafters.eagle import layouts
from specjax.drafters.eagle.config import HeadConfig, new_head, speculators_config
from specjax.drafters.eagle.layouts import FLAGS, LAYER, TAPS
from specjax.models.checkpoints.checkpoint import read_config
from specjax.models.checkpoints.hub import public_name
from specjax.models.checkpoints.shapes import Shape
from tests import distilling, tiny

SIZES = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 2048}
SIZES |= {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
# As SpecForge has it for Qwen2.5.
FLAT = SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 16_000, "rope_theta": 1e6}
FLAT |= {
    "rope_scaling": None,
    "max_window_layers": 28,
    "sliding_window": 131_072,
    "use_sliding_window": False,
}
# What the trainer of `speculators` adds to a layer by default.
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 2048, "use_sliding_window": True}
NESTED = json.loads((distilling.PLAIN_HEAD / "config.json").read_text())

# vLLM reads these with no default, but for RoPE, whose default is wrong.
LAYER_KEYS = {*SIZES, "head_dim", "rope_parameters", "num_aux_hidden_states"}
LAYER_TENSORS = ["hidden_norm", "input_layernorm", "post_attention_layernorm"]
LAYER_TENSORS += [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]


def nested(**layer):
    return NESTED | {LAYER: NESTED[LAYER] | layer}


@pytest.mark.parametrize(
    ("raw", "window"),
    [
        (nested(**WINDOW), 2048),
        (nested(**WINDOW, model_type="qwen3", max_window_layers=28), 2048),
        (nested(**WINDOW | {"layer_types": ["full_attention"], "use_sliding_window": False}), 0),
        (FLAT, 0),
        (FLAT | {"model_type": "qwen2"}, 0),
        (FLAT | {"sliding_window": 512, "target_model_type": "gemma3_text", "decoder_sparse_step": 1}, 0),
        (FLAT | WINDOW, 2048),
    ],
)
def test_a_head_has_a_window_if_its_layer_type_says_so(raw, window):
    assert read_config(raw).layers[0].window == window


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"taps": (), "draft_vocabulary": 16_000, "norm_output": False}),
        ({"eagle_config": {"layer_ids": [2, 14, 25]}}, {"taps": (2, 14, 25)}),
        ({"eagle_config": {TAPS: [1, 13, 24], "use_aux_hidden_state": True}}, {"taps": (2, 14, 25)}),
        ({TAPS: [14, 2, 25]}, {"taps": (2, 14, 25)}),
        ({"target_layer_ids": [1, 13], "num_aux_hidden_states": 2}, {"taps": (2, 14)}),
        ({"draft_vocab_size": None}, {"draft_vocabulary": 152_064}),
        ({"norm_output": True, "fc_norm": True}, {"norm_output": True, "fc_norm": True}),
        ({"norm_before_fc": True, "norm_before_residual": True}, dict.fromkeys(FLAGS[:2], True)),
        ({"norm_before_fc": False, "eagle_config": {"norm_before_fc": True}}, {"norm_before_fc": True}),
        ({"architectures": ["Eagle3Qwen3ForCausalLM"]}, {"head_norm": True}),
    ],
)
def test_a_flat_key_means_what_it_does_to_the_engines(changes, expected):
    assert vars(read_config(FLAT | changes)).items() >= expected.items()


def test_a_flat_head_is_known_by_its_architecture_and_may_have_a_multimodal_rope():
    unsized = {key: value for key, value in FLAT.items() if key != "draft_vocab_size"}
    assert read_config(unsized).draft_vocabulary == 152_064
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    assert read_config(FLAT | {"rope_scaling": rope}) == read_config(FLAT)


def test_taps_that_the_engines_would_read_differently_get_a_warning(caplog):
    assert read_config(FLAT | {TAPS: [2, 3, 4], "eagle_config": {TAPS: [2, 3, 4]}}).taps == (2, 3, 4)
    assert "name different layers" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"eagle_config": {"use_aux_hidden_state": False}},
        {"eagle_config": {"use_last_layernorm": False}},
        {"eagle_config": {"use_mtp_layernorm": True}},
        {"eagle_config": {"parallel_draft_step": 4}},
        {"architectures": ["PEagleDraftModel"]},
        {"architectures": ["Gemma4Eagle3Model"]},
        {"use_aux_hidden_state": False},
        {"parallel_drafting": True},
        {"num_aux_hidden_states": 4},
        {"rope_is_neox_style": False},
        {"logit_scale": 0.5},
        {"use_aux_norm": True},
        {"bias": True},
        {"num_hidden_layers": 2},
        {"layer_types": ["linear_attention"]},
    ],
)
def test_what_the_engines_honour_and_we_do_not_is_refused_by_name(changes):
    with pytest.raises(SpecjaxError, match=f"the setting {next(iter(changes))}"):
        read_config(FLAT | changes)


@given(
    st.lists(st.integers(0, 28), min_size=1, max_size=5, unique=True).map(sorted),
    st.fixed_dictionaries({flag: st.booleans() for flag in FLAGS}),
    st.sampled_from([{}, WINDOW, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}]),
)
def test_a_head_means_the_same_in_both_exports(taps, flags, layer):
    raw = FLAT | {TAPS: taps} | flags | layer
    head = HeadConfig.read(raw)
    ours = speculators_config(raw, head, Shape("Qwen3-32B")) | {"dtype": "bfloat16"}
    flat = layouts.flat_config(ours)
    as_sglang_sees_it = {key: value for key, value in flat.items() if key != TAPS}
    assert HeadConfig.read(ours) == HeadConfig.read(flat) == HeadConfig.read(as_sglang_sees_it) == head
    assert ours[LAYER].keys() >= LAYER_KEYS and ours[LAYER]["num_aux_hidden_states"] == len(taps)
    assert layouts.beyond_sglang(ours) == ("norm_before_residual" if head.norm_before_residual else None)


def test_a_new_head_has_the_targets_rope_and_names_it_as_other_libraries_can():
    target = tiny.Checkpoint(tiny.REFERENCE / "llama3")
    target.name = "org/model@v2"
    raw = new_head(target, (0, 1), 20, None)
    assert HeadConfig.read(raw).layers[0].frequencies == target.config.layers[0].frequencies
    assert raw["speculators_config"]["verifier"]["name_or_path"] == "org/model"


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.LATER_FAMILIES)
def test_every_family_gets_a_head_of_its_width_with_a_rope_that_the_engines_have(family):
    target = tiny.Checkpoint(tiny.REFERENCE / family)
    raw = new_head(target, (0, 1), 20, None)
    assert HeadConfig.read(raw).fitted_to(target.config, "head").hidden == target.config.hidden
    rope = raw[LAYER]["rope_parameters"]
    assert rope["rope_type"] in ("default", "linear", "llama3", "yarn")
    assert not any(key.startswith(("mrope", "partial")) for key in rope)


def test_a_head_may_have_yarn():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    frequencies = read_config(FLAT | {"rope_scaling": rope}).layers[0].frequencies
    assert frequencies.scale == pytest.approx(1 + 0.1 * np.log(4))
    assert frequencies.values[-1] == pytest.approx(read_config(FLAT).layers[0].frequencies.values[-1] / 4)


@pytest.fixture
def deeper(tmp_path):
    """A target with a layer after the last that the tests' heads tap."""
    (home := tmp_path / "home" / "someone").mkdir(parents=True)
    return tiny.write_model(home / "deeper", vocab_size=67, hidden_size=36, head_dim=8, num_hidden_layers=3)


def untrained(changes):
    student = choose_student(distilling.recipe(changes))
    return student, {name: np.zeros(x.shape, x.dtype) for name, x in student.layout.items()}


@pytest.mark.parametrize(
    ("changes", "more"),
    [
        (distilling.NEW_HEAD, []),
        ({"student": distilling.PLAIN_HEAD}, [f"fc_norm.{i}" for i in range(3)]),
    ],
)
def test_the_exports_have_every_key_and_tensor_that_the_engines_ask_for(deeper, changes, more):
    student, weights = untrained(changes | {"target": deeper})
    for files, layer, embedding in (
        (student.files(weights), "layers.0", True),
        (student.flat_files(weights), "midlayer", bool(more)),
    ):
        config, tensors = json.loads(files["config.json"]), load(files["model.safetensors"])
        assert config.get(LAYER, config).keys() >= LAYER_KEYS
        assert (config[TAPS], config["draft_vocab_size"]) == ([0, 1, 2], len(tensors["d2t"]))
        names = ["fc", "norm", "lm_head", *more, *(f"{layer}.{name}" for name in LAYER_TENSORS)]
        names += ["embed_tokens"] * embedding
        assert tensors.keys() == {"d2t", "t2d", *(f"{name}.weight" for name in names)}
    assert (config["architectures"], config["eagle_config"][TAPS]) == (["LlamaForCausalLMEagle3"], [-1, 0, 1])


def exported(changes, folder, category="plain"):
    student, weights = untrained(changes)
    stored = load_distillation(tiny.REFERENCE / "distill-v2")
    for prompt in stored.results["prompts"]:
        prompt["category"] = category
    stored.manifest["config"] |= {
        role: str(changes[role]) for role in ("target", "student") if role in changes
    }
    folder.mkdir()
    finished = type(stored)(folder, stored.manifest, stored.metrics, stored.results)
    write_draft(student, weights, finished)
    return student, finished


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"student": distilling.NORMED_HEAD}, "norm_before_residual"),
        ({"student": distilling.PLAIN_HEAD}, "a tap on the last layer's output"),
        (distilling.NEW_HEAD, "a tap on the last layer's output"),
    ],
)
def test_there_is_no_flat_export_of_a_head_that_sglang_would_misread(tmp_path, caplog, changes, reason):
    exported(changes | {"target": tiny.LLAMA}, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["draft"] and reason in caplog.text


def test_nor_of_one_whose_taps_sglang_would_put_in_another_order():
    raw = new_head(Shape("Qwen3-8B"), (18, 2, 33), 20, None)
    assert layouts.beyond_sglang(raw) == "taps that are not in rising order"


def test_both_exports_are_written_with_cards_that_spell_out_control_characters(tmp_path, deeper):
    changes = distilling.NEW_HEAD | {"target": deeper}
    student, finished = exported(changes, tmp_path / "run", "red\x1b[31m\u202e\x07")
    for name in ("draft", "draft-flat"):
        assert tiny.Checkpoint(finished.folder / name).config == student.config
        card = (finished.folder / name / "README.md").read_text()
        assert "x1b" in card and all(line.isprintable() for line in f"{card}{finished}".split("\n"))


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "model"])
def test_no_exported_file_holds_a_path(tmp_path, deeper, kind):
    changes = {
        "eagle3": distilling.NEW_HEAD,
        "dflash": {"student": kind, "block.taps": (1,), "block.layers": 1},
    }
    if kind == "model":
        small = tiny.write_model(
            deeper.with_name("small"), tokenizer=True, _name_or_path=str(deeper), base=[str(deeper)]
        )
        tiny.write_model(deeper, tokenizer=True)
        settings = json.loads((small / "tokenizer_config.json").read_text())
        settings |= {"tokenizer_file": "/gone/someone/tokenizer.json", "note": "/think"}
        (small / "tokenizer_config.json").write_text(json.dumps(settings))
        (small / "trainer_config.json").write_text("{output: /home/someone}")
        changes[kind] = {"student": small}
    _, finished = exported(changes[kind] | {"target": deeper}, tmp_path / "run")
    written = [path for path in finished.folder.rglob("*") if path.is_file()]
    assert len(written) >= 3 and not [path for path in written if b"someone" in path.read_bytes()]
    draft = tiny.Checkpoint(finished.draft)
    if kind == "model":
        assert draft.tokenizer.init_kwargs["note"] == "/think"
    else:
        assert draft.raw["speculators_config"]["verifier"]["name_or_path"] == "deeper"


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("org/model@refs/pr/3", "org/model@refs/pr/3"),
        ("toy:target", "toy:target"),
        ("someone/mine", "mine"),
        ("~/gone/mine/", "mine"),
        ("random:/home/someone/mine", "mine"),
        ("C:\\Users\\someone\\mine", "mine"),
        ("/home/someone/hub/models--org--model/snapshots/0a1b", "org/model"),
    ],
)
def test_a_published_name_says_nothing_of_where_a_folder_lies(tmp_path, monkeypatch, name, public):
    (tmp_path / "someone" / "mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert public_name(name) == public
