"""`shardvec similarity`."""

import numpy as np
import pytest

from shardvec import Embeddings
from tests.support import run_shardvec


def test_the_command_prints_the_cosine_of_two_keys(word_run):
    result = run_shardvec("similarity", word_run, "t0_é0", "t1_é0")

    with Embeddings(word_run) as embeddings:
        first, second = embeddings[["t0_é0", "t1_é0"]]
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert float(result.stdout) == pytest.approx(cosine, abs=1e-4)
