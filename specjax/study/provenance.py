"""What a run's manifest says about its inputs."""

from typing import Any

from specjax.core.verifiers import VERIFIERS
from specjax.runs.parts import revision
from specjax.runs.provenance import environment as environment
from specjax.study.bench import Bench
from specjax.utils.files import digest


def inputs(bench: Bench) -> dict[str, Any]:
    """A run resumes only if none of this has changed."""
    experiment, tokenizer = bench.experiment, bench.target.tokenizer
    drafts = {name: bench.setups[name].draft for name in experiment.drafts if name != "lookup"}
    verifiers = {name: part for name, part in experiment.verifiers.items() if name not in VERIFIERS}
    parts = {experiment["target"]: bench.target} | drafts | verifiers
    return {
        "config": experiment.resolved,
        "revisions": {name: revision(part) for name, part in parts.items()},
        "tokenizer_hash": tokenizer and digest([tokenizer.get_vocab(), tokenizer.chat_template]),
        "prompts_hash": digest([vars(each) for each in bench.conversations]),
    }
