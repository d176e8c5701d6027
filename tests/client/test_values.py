"""Values as notebooks and data frames hand them over."""

import numpy as np
import pytest

from slotwise import SlotwiseError
from slotwise.request.options import derived_seed


def test_numpy_values_stand_for_pythons(blocking):
    usual = {"temperature": 0.5, "max_tokens": 4, "seed": 1, "logit_bias": {97: 2.0}}
    given = {"temperature": np.float64(0.5), "max_tokens": np.int64(4), "seed": 1, "stop": None}
    given["logit_bias"] = {np.int64(97): np.float32(2)}
    texts = [answer.text for answer in blocking.map(["a", "b"], **usual)]
    assert [answer.text for answer in blocking.map(np.array(["a", "b"]), **given)] == texts
    assert blocking.tokenize(np.array([97, 98])) == [97, 98]
    assert np.allclose(blocking.embed(np.array(["a", "b"])), blocking.embed(["a", "b"]), atol=1e-4)


@pytest.mark.parametrize("tools", [dict, {"name": "now"}, "now"])
def test_a_tool_outside_a_list_is_refused(blocking, tools):
    with pytest.raises(SlotwiseError, match="tools: give a list"):
        blocking.generate("a", tools=tools)


def test_a_message_without_content_is_refused(blocking):
    with pytest.raises(SlotwiseError, match='has no "content"'):
        blocking.generate([{"role": "user", "text": "x"}])


def test_derived_seeds_never_change():
    assert [derived_seed(1, 2), derived_seed(1, 2, 0)] == [2095879784943828947, 8694802136457588789]
