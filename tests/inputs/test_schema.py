from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.inputs.schema import Config, Count, Flag, Listed, Maybe, Renaming, Share, Text, whole
from specjax.utils.values import checked_number
from tests import distilling


class Section(Config):
    steps: Maybe[Count] = None
    optimiser: Literal["adamw", "muon"] = "adamw"
    share: Share = 0


class Example(Config):
    name: Text = "a"
    taps: Maybe[Listed[Annotated[int, whole(0, 9)]]] = None
    remat: Flag = True
    rename: Renaming = None
    train: Section


def test_values_arrive_in_pythons_own_types():
    given = Example.default_config()
    given.name, given.taps, given.train.steps = Path("b"), np.arange(2), 5
    config = Example.read(given.to_dict(), {"train.steps": "none", "rename.x": "y"})
    train = {"steps": None, "optimiser": "adamw", "share": 0.0}
    assert config.model_dump() == {
        "name": "b",
        "taps": (0, 1),
        "remat": True,
        "rename": {"x": "y"},
        "train": train,
    }
    assert (type(config.taps[0]), type(config.train.share)) == (int, float)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("train.steps", True, "train.steps is True; give a whole number from 1 up"),
        ("train.share", float("nan"), "train.share is nan; give a number from 0 to 1"),
        ("train.optimiser", "moun", "train.optimiser is 'moun'; did you mean 'muon'?"),
        ("taps", [1, 10], "taps is 10; give a whole number from 0 to 9"),
        ("taps", [], "taps has 0 values; give from 1 to 10,000"),
        ("remat", 1, "remat is 1; give True or False"),
        ("name", "", "name is ''; give a name as text"),
        ("steps", 1, "the config has no key 'steps'; did you mean 'train.steps'?"),
    ],
)
def test_a_mistake_names_its_key_and_its_remedy(key, value, message):
    with pytest.raises(SpecjaxError) as error:
        Example.read({}, {key: value})
    assert str(error.value) == message


@pytest.mark.parametrize(
    "value, limits, remedy",
    [
        ([1], (False, 0, 1e38), "a number from 0 up"),
        (1e39, (False, 0, 1e38), "a number from 0 to 1e+38"),
        (0, (False, 1e-30, 1), "a number above 0 and at most 1"),
        ("all", (False, 1e-9, 1e9), "a number above 0"),
        (1e-12, (False, 1e-9, 1e9), "a number from 1e-09 up"),
        (None, (False, -1e6, 1e6), "a number"),
        (-1e7, (False, -1e6, 1e6), "a number from -1,000,000 up"),
        (-1, (True, 0, 2**31 - 1), "a whole number from 0 up"),
        (0.5, (True, 1, 2**16), "a whole number from 1 to 65,536"),
    ],
)
def test_a_far_bound_is_named_only_to_a_value_past_it(value, limits, remedy):
    with pytest.raises(SpecjaxError) as error:
        checked_number("rate", value, limits)
    assert str(error.value) == f"rate is {value!r}; give {remedy}"


def test_a_list_as_the_learning_rate_gets_plain_words():
    with pytest.raises(SpecjaxError, match=r"learning_rate is \[0.1, 0.2\]; give a number from 0 up$"):
        distilling.recipe({"train.learning_rate": [0.1, 0.2]})
