"""A plugin other than `nvfp4`, alone, under real verl and real vLLM."""

import pytest
from int8_runs import assert_trains_a_dense_model
from runs import IN_ONE_PROCESS, UNCOMPILED


@pytest.mark.extended
def test_its_own_weight_format_and_scorer_train_a_dense_model(tmp_path):
    assert_trains_a_dense_model(tmp_path, IN_ONE_PROCESS, *UNCOMPILED)
