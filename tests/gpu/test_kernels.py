"""The Triton kernels, which run in Triton's interpreter, or with --gpu on the GPU."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton

from shardvec.sharding.tables.gpu_pooling import GpuPool
from shardvec.sharding.tables.pooling import pool_rows
from shardvec.trainer.data.windows import WindowBuffers
from shardvec.trainer.kernels.cpu.sampling import build_alias_table, draw_outputs
from shardvec.trainer.kernels.gpu.sampling import draw_negatives
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.tasks.task import Step
from shardvec.trainer.tasks.words import gpu_text
from shardvec.trainer.tasks.words.gpu import GpuTrainer
from tests.support import ROOT, run_command

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("max_resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_sampled_windows_match_the_cpu(
    world, sgns_overrides, tmp_path, monkeypatch, max_resident_bytes
):
    monkeypatch.setattr(gpu_text, "MAX_RESIDENT_BYTES", max_resident_bytes)
    model = load_model("sgns", [*sgns_overrides, f"run_dir={tmp_path}", "data.sample=1e-3"])
    data = model.load_or_prepare_data()
    corpus = model.build_window_spec(data, rank_count=1).corpus
    sampler = gpu_text.GpuTextSampler(corpus, model.create_task(world, data).tables)
    steps = [
        Step(number=0, epoch=0, examples=range(50, 500), progress=0),
        Step(number=1, epoch=1, examples=range(len(corpus) - 99, len(corpus)), progress=0),
    ]

    for step, text in sampler.upload_steps(iter(steps)):
        words, spans, states, retained_count = sampler.subsample_text(text)

        assert 0 < retained_count < len(step.examples)
        cpu_arrays = corpus.sample_context_windows(step.epoch, step.examples, WindowBuffers(1000))
        for tensor, expected in zip([words, spans, states], cpu_arrays, strict=True):
            actual = tensor[:retained_count].cpu().numpy().astype(expected.dtype)
            assert np.array_equal(actual, expected)


def test_drawn_negatives_match_the_cpu(copy_to_device):
    window_count = 30
    negative_count = 11
    state_stride = 3
    random = np.random.default_rng(0)
    alias_table = build_alias_table(random.random(50) ** 4, np.arange(7, 57, dtype=np.uint32))
    states = random.integers(2**64, size=window_count * state_stride, dtype=np.uint64)

    cpu_outputs = np.empty((window_count, 1 + negative_count), np.uint32)  # a positive comes first
    draw_outputs(
        words=np.zeros(window_count, np.uint32),
        states=states[::state_stride].copy(),
        positives=np.zeros(1, np.uint32),
        noise_table=alias_table,
        negative_count=negative_count,
        outputs=cpu_outputs,
    )

    negatives = copy_to_device(np.zeros((window_count, negative_count), np.int32))
    block_size = 128
    grid = (triton.cdiv(negatives.numel(), block_size),)
    draw_negatives[grid](
        states=copy_to_device(states),
        aliases=copy_to_device(alias_table),
        alias_count=len(alias_table),
        negatives=negatives,
        count=negatives.numel(),
        draws=negative_count,
        state_stride=state_stride,
        BLOCK=block_size,
    )

    assert np.array_equal(negatives.cpu(), cpu_outputs[:, 1:])


def compute_pooling_and_gradient(pool, to_tensor, table, arrays):
    """Return `pool(table, *arrays)`, and the gradient of its sum of squares, both on the CPU."""
    rows = to_tensor(table).requires_grad_()
    tensors = [None if array is None else to_tensor(array) for array in arrays]
    pooled = pool(rows, *tensors)
    pooled.square().sum().backward()
    return pooled.detach().cpu(), rows.grad.cpu()


@pytest.mark.parametrize("width", [4, 20, 600])
@pytest.mark.parametrize("mode", ["rows", "bags", "weighted bags"])
def test_pooling_and_its_gradient_match_pytorch(copy_to_device, width, mode):
    random = np.random.default_rng(width)
    slots = random.integers(9, size=45)
    offsets = np.array([0, 0, 1, 4, 45])  # the first bag is empty
    weights = random.random(45, np.float32)
    table = random.random((10, width), np.float32)  # no slot refers to the last row
    arrays_by_mode = {
        "rows": [slots, None, None],
        "bags": [slots, offsets, None],
        "weighted bags": [slots, offsets, weights],
    }
    arrays = arrays_by_mode[mode]

    actual = compute_pooling_and_gradient(GpuPool.apply, copy_to_device, table, arrays)

    expected = compute_pooling_and_gradient(pool_rows, torch.tensor, table, arrays)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]

    result = run_command(command, cwd=ROOT, env=environment)

    assert "train_tiles sm_80 uses tensor cores" in result.stdout
    assert "train_tiles sm_90 uses tensor cores" in result.stdout


@pytest.mark.parametrize(
    ("kind", "model_overrides", "uses_exchange", "outputs_per_prediction"),
    [
        ("sgns", ["model.loss=ns"], False, 6),
        ("sgns", ["model.loss=ns"], True, 6),
        # The mean depth of a Huffman tree over 12 equally frequent words is 3.7.
        ("fasttext", ["model.loss=hs", "model.subwords.buckets=50"], True, 3.7),
    ],
    ids=["sgns", "sgns with exchange", "fasttext with exchange"],
)
def test_the_gpu_trainer_lowers_the_loss(
    world, tmp_path, kind, model_overrides, uses_exchange, outputs_per_prediction
):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("a b c d\ne f g h\ni j k l\n" * 16)
    batch_size = 96  # half of the corpus
    overrides = [
        f"data.train={corpus}",
        f"run_dir={tmp_path}",
        "data.sample=0",
        "model.dim=8",
        "train.lr=0.2",
        f"train.batch_size={batch_size}",
    ]
    model = load_model(kind, [*overrides, *model_overrides])
    data = model.load_or_prepare_data()
    task = model.create_task(replace(world, uses_exchange=uses_exchange), data)
    trainer = GpuTrainer(model.build_window_spec(data, rank_count=1), task.tables)

    steps = []
    for number in range(10):
        epoch, batch_index = divmod(number, 2)
        examples = range(batch_index * batch_size, (batch_index + 1) * batch_size)
        steps.append(Step(number, epoch, examples, progress=0.5))
    losses = [float(loss.total / loss.weight) for _, loss in trainer.train(iter(steps))]

    # An untrained model gives each output the probability 1/2.
    assert losses[0] == pytest.approx(outputs_per_prediction * np.log(2), rel=0.1)
    assert losses[-1] < 0.75 * losses[0]
