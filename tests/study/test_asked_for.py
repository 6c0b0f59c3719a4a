"""A check, an audit and a walk-through do what they were asked, or refuse."""

import pytest

from specjax import SpecjaxError, study
from specjax.study.auditing import Auditor
from specjax.study.verdicts import Finding

TOYS = {"target": "toy:target", "draft": "toy:draft", "mesh": {}}
ONLY_FOR_RUNS = [{"rate": 2}, {"concurrency": 2}, {"prefix_cache": 1}, {"hourly_price": 1}, {"score": max}]
ONLY_FOR_RUNS += [{"verdict.exact": True}, {"seed": (0, 1)}, {"turns": 2}]


def walk(*config, **keys):
    return study.walk_through("Hi", *config, **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gamma": "auto", "verifier": "coupled"}, "under the token verifier"),
        ({"gamma": "auto"}, "under the token verifier"),
        ({"verifier": "block"}, "under the token verifier"),
        ({"draft": ("toy:draft", "lookup")}, "draft has several values"),
        ({"temperature": (0, 1)}, "temperature has several values"),
        ({"prompts": "builtin:collapse"}, "does not take prompts"),
    ],
)
def test_a_walk_through_refuses_what_it_cannot_show(keys, message):
    with pytest.raises(SpecjaxError, match=message):
        walk(**TOYS | keys)


@pytest.mark.parametrize(
    ("keys", "drafts"),
    [({}, 4), pytest.param({"gamma": 2, "verifier": "token"}, 2, marks=pytest.mark.exhaustive)],
)
def test_a_walk_through_drafts_as_many_as_asked(keys, drafts, caplog):
    config = study.default_config()
    config.update(TOYS | {"max_new_tokens": 8, "rate": (1, 2)})
    assert walk(config, **keys).draft.position.max() == drafts
    assert "The config has rate, which a walk-through leaves out" in caplog.text


@pytest.mark.parametrize("command", [study.check, study.audit, walk])
@pytest.mark.parametrize("keys", ONLY_FOR_RUNS, ids=min)
def test_a_key_that_only_a_run_uses_is_refused(command, keys):
    with pytest.raises(SpecjaxError, match=f"does not take .*{min(keys)[:4]}"):
        command(**TOYS | keys)


@pytest.mark.parametrize(("keys", "length"), [({}, 64), ({"max_new_tokens": 128}, 128)])
def test_an_audit_covers_every_value_that_is_swept(keys, length, monkeypatch):
    seen = []

    def sampled(self, cell, tokens, level, seed):
        seen.append((cell.gamma, cell.temperature, cell.batch_size, next(self._first_turns(cell)).budget))
        return []

    monkeypatch.setattr(Auditor, "sampled", sampled)
    monkeypatch.setattr(Auditor, "greedy", lambda *_: Finding(True, ""))
    found = study.audit(**TOYS | keys, gamma=(2, 4), temperature=(0, 0.5, 1), batch_size=(1, 2))
    assert sorted(seen) == [(g, t, b, length) for g in (2, 4) for t in (0.5, 1) for b in (1, 2)]
    assert len(found.findings) == 8
