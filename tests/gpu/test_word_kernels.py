"""The CPU and the GPU kernels of the word models, compared with one reference."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import triton

from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.sharded import ShardedTables
from shardvec.trainer.kernels.cpu import glove as cpu_glove
from shardvec.trainer.kernels.cpu.cooccurrence import RECORD
from shardvec.trainer.kernels.cpu.simd import LANES, TILE_ROWS
from shardvec.trainer.kernels.cpu.windows import WindowExamples, train_windows
from shardvec.trainer.kernels.gpu import glove as gpu_glove
from shardvec.trainer.kernels.gpu.windows import train_tiles
from shardvec.trainer.models.cbow import CbowDefinition
from shardvec.trainer.models.sgns import SkipGramDefinition
from shardvec.trainer.tasks.words.damping import Curvatures, Damping
from shardvec.trainer.tasks.words.pull import span_matrices
from shardvec.trainer.tasks.words.row_transfer import CpuRowTransfer, GpuRowTransfer
from tests import reference
from tests.word_support import compute_huffman_paths, draw_windows, encode_tokens

pytestmark = pytest.mark.any_device

GRID = (2,)  # two programs divide the work of each GPU kernel

VOCABULARY_SIZE = 20
TEXT_LENGTH = 75
ROW_COUNT = 90
FIRST_OUTPUT_ROW = 50  # the rows before it are inputs
SECOND_MATRIX_START = 60  # the GPU kernel reads the rows from this one on from a second tensor
WINDOW_LEARNING_RATE = 1e-4  # so low that the order of the updates does not matter
GPU_TILE_SIZE = 32
MIN_EXPOSURE = 1e-3  # as in `kernels.gpu.rows.compute_damping`

GLOVE_WORD_COUNT = 40
GLOVE_X_MAX = 10.0
GLOVE_ALPHA = 0.75
GLOVE_LEARNING_RATE = 0.05


@dataclass(frozen=True)
class WindowCase:
    """A variant of the window kernels. `contention` damps the updates of the GPU kernel only."""

    width: int
    window: int
    is_cbow: bool = False
    has_subwords: bool = False
    is_hierarchical: bool = False
    contention: float = 0.0


WINDOW_CASES = [
    WindowCase(width=8, window=1),
    WindowCase(width=56, window=40),
    WindowCase(width=128, window=5, is_hierarchical=True, contention=3.0),
    WindowCase(width=24, window=5, is_cbow=True, contention=3.0),
    WindowCase(width=16, window=20, is_cbow=True, is_hierarchical=True),
    WindowCase(width=32, window=3, has_subwords=True),
    WindowCase(width=40, window=4, is_cbow=True, has_subwords=True, is_hierarchical=True),
]


class WindowInputs:
    """Random weights and a random text for a `WindowCase`.

    Attributes:
        random: The generator, for a test's further draws.
        weights: float32 [ROW_COUNT, width].
        words: uint32 [TEXT_LENGTH] ids. Without subwords, a word's input row is its id.
        positives: uint32 [TEXT_LENGTH]. Each word's output row, for negative sampling.
        spans: [TEXT_LENGTH, 2]. The number of context words before and after each word.
        subword_bounds, subword_rows: Each id's list of input rows. Without subwords,
            `subword_rows` is empty.
        path_bounds, path_rows, codes: Each id's padded Huffman path, and its labels.
    """

    def __init__(self, case):
        random = np.random.default_rng(case.width)
        self.case = case
        self.random = random
        self.weights = random.normal(0, case.width**-0.25, (ROW_COUNT, case.width))
        self.weights = self.weights.astype(np.float32)

        self.words = random.integers(VOCABULARY_SIZE, size=TEXT_LENGTH, dtype=np.uint32)
        self.positives = self.words + FIRST_OUTPUT_ROW
        tokens = encode_tokens(self.words, is_line_start=random.random(TEXT_LENGTH) < 0.05)
        _, self.spans, _ = draw_windows(tokens, keep_probabilities=[1], window=case.window)

        self.subword_bounds = np.append(0, random.integers(1, 6, VOCABULARY_SIZE).cumsum())
        subword_count = self.subword_bounds[-1] if case.has_subwords else 0
        self.subword_rows = random.integers(FIRST_OUTPUT_ROW, size=subword_count, dtype=np.uint32)

        # Exponentially decreasing counts give a deep tree, whose paths span several tiles.
        counts = 3 ** np.arange(VOCABULARY_SIZE)[::-1] // 500
        self.path_bounds, nodes, self.codes = compute_huffman_paths(counts, TILE_ROWS)
        self.path_rows = nodes.view(np.uint32) + FIRST_OUTPUT_ROW

    def train_reference(self, get_negatives):
        """Return the reference's update of `weights`, and its loss.

        Args:
            get_negatives: Maps a center's position to the rows of its negatives and their weights,
                which are broadcastable to [the window's inputs, negatives].
        """
        definition_class = CbowDefinition if self.case.is_cbow else SkipGramDefinition
        compute_predictors = definition_class(None).compute_predictors
        input_rows = [self._get_input_rows(word) for word in self.words]
        windows = reference.iterate_window_inputs(
            ROW_COUNT, input_rows, self.spans, compute_predictors
        )

        weights = self.weights.astype(np.float64)
        loss = 0
        for center, inputs in enumerate(windows):
            for rows, pair_weights, labels in self._iterate_outputs(center, get_negatives):
                loss += reference.apply_logistic_update(
                    weights, *inputs, rows, pair_weights, labels, WINDOW_LEARNING_RATE
                )
        return weights - self.weights, loss

    def _get_input_rows(self, word):
        if not self.case.has_subwords:
            return [word]
        return self.subword_rows[self.subword_bounds[word] : self.subword_bounds[word + 1]]

    def _iterate_outputs(self, center, get_negatives):
        """Yield the output rows, pair weights and labels of each update of one window."""
        if self.case.is_hierarchical:
            word = self.words[center]
            padded_path = self.path_rows[self.path_bounds[word] : self.path_bounds[word + 1]]
            root = padded_path[0]
            path = np.append(root, padded_path[padded_path != root])
            yield path, 1, (self.codes[word] >> np.arange(len(path))) & 1
        else:
            yield [self.positives[center]], 1, 1
            negative_rows, negative_weights = get_negatives(center)
            yield negative_rows, negative_weights, 0


def assert_update_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("case", WINDOW_CASES, ids=str)
def test_the_cpu_window_kernel_matches_the_reference(case):
    inputs = WindowInputs(case)
    # The negatives exclude the positives' rows, since the kernel ignores a repeated positive.
    first_negative_row = FIRST_OUTPUT_ROW + VOCABULARY_SIZE
    outputs_per_window = 2 * TILE_ROWS
    negatives = inputs.random.integers(
        first_negative_row, ROW_COUNT, (TEXT_LENGTH, outputs_per_window - 1)
    )
    examples = WindowExamples(
        inputs=inputs.words,
        spans=inputs.spans,
        targets=inputs.words,
        subword_bounds=inputs.subword_bounds,
        subword_slots=inputs.subword_rows,
        output_bounds=inputs.path_bounds,
        output_slots=inputs.path_rows,
        codes=inputs.codes,
    )
    if not case.is_hierarchical:
        examples = examples._replace(
            targets=np.arange(TEXT_LENGTH, dtype=np.uint32),
            output_bounds=np.arange(TEXT_LENGTH + 1) * outputs_per_window,
            output_slots=np.column_stack([inputs.positives, negatives]).astype(np.uint32).ravel(),
            codes=np.ones(TEXT_LENGTH, np.int64),
        )
    matrices = tuple(rows.copy() for rows in np.split(inputs.weights, 3))

    train_windows(
        matrices,
        examples,
        is_cbow=case.is_cbow,
        learning_rate=WINDOW_LEARNING_RATE,
        trainable=(True, True),
        inputs_per_update=1 + case.width % 7,  # an arbitrary value that differs among the cases
    )

    expected_update, _ = inputs.train_reference(lambda center: (negatives[center], 1))
    assert_update_close(np.concatenate(matrices) - inputs.weights, expected_update)


def run_gpu_window_kernel(inputs, negatives, negative_weight, frequencies, copy_to_device):
    """Return the update of the weights, the summed loss and the prediction count."""
    case = inputs.case

    def copy_as_int32(array):
        return copy_to_device(np.int32(array))

    def copy_if(is_used, array):
        return copy_to_device(array) if is_used else None

    first_matrix = copy_to_device(inputs.weights[:SECOND_MATRIX_START])
    second_matrix = copy_to_device(inputs.weights[SECOND_MATRIX_START:])
    losses = copy_to_device(np.zeros(2, np.float32))
    train_tiles[GRID](
        *span_matrices(first_matrix, SECOND_MATRIX_START, second_matrix),
        frequencies=copy_to_device(frequencies),
        losses=losses,
        inputs=copy_as_int32(inputs.words),
        spans=copy_as_int32(inputs.spans),
        targets=copy_as_int32(inputs.words if case.is_hierarchical else inputs.positives),
        negatives=copy_as_int32(negatives),
        word_count=copy_as_int32([TEXT_LENGTH]),
        subword_bounds=copy_if(case.has_subwords, inputs.subword_bounds),
        subwords=copy_if(case.has_subwords, inputs.subword_rows),
        path_bounds=copy_if(case.is_hierarchical, inputs.path_bounds),
        nodes=copy_if(case.is_hierarchical, inputs.path_rows),
        codes=copy_if(case.is_hierarchical, inputs.codes),
        window=case.window,
        draws=negatives.shape[1],
        negative_weight=negative_weight,
        input_rate=WINDOW_LEARNING_RATE,
        output_rate=WINDOW_LEARNING_RATE,
        input_contention=case.contention,
        output_contention=case.contention,
        IS_CBOW=case.is_cbow,
        WIDTH=case.width,
        COLUMNS=max(triton.next_power_of_2(case.width), 16),
        TILE=GPU_TILE_SIZE,
        BLOCK=32,
    )

    update = torch.cat([first_matrix, second_matrix]).cpu().numpy() - inputs.weights
    loss, prediction_count = losses.tolist()
    return update, loss, prediction_count


def compute_damping_factors(frequencies, contention):
    """Return the [ROW_COUNT, 1] factors of the updates. Only the first matrix is damped."""
    exposures = frequencies * contention
    exposures[SECOND_MATRIX_START:] = 0
    exposures = np.maximum(exposures, MIN_EXPOSURE)[:, None]
    return -np.expm1(-exposures) / exposures


@pytest.mark.parametrize("case", WINDOW_CASES, ids=str)
def test_the_gpu_window_kernel_matches_the_reference(copy_to_device, case):
    inputs = WindowInputs(case)
    tile_count = triton.cdiv(TEXT_LENGTH, GPU_TILE_SIZE)
    draws_per_tile = case.width + 3
    negative_weight = 5 / draws_per_tile
    negatives = inputs.random.integers(FIRST_OUTPUT_ROW, ROW_COUNT, (tile_count, draws_per_tile))
    frequencies = inputs.random.random(ROW_COUNT, np.float32)

    def get_negatives(center):
        """Each input is trained against the negatives of the tile that holds its position."""
        input_positions = reference.get_context_positions(center, inputs.spans[center])
        if case.is_cbow and len(input_positions):
            input_positions = np.array([center])
        negative_tiles = np.arange(tile_count).repeat(draws_per_tile)
        is_same_tile = input_positions[:, None] // GPU_TILE_SIZE == negative_tiles
        return negatives.ravel(), np.where(is_same_tile, negative_weight, 0)

    update, loss, prediction_count = run_gpu_window_kernel(
        inputs, negatives, negative_weight, frequencies, copy_to_device
    )

    undamped_update, expected_loss = inputs.train_reference(get_negatives)
    damping_factors = compute_damping_factors(frequencies, case.contention)
    assert_update_close(update, undamped_update * damping_factors)
    assert loss == pytest.approx(expected_loss, rel=0.02)

    context_sizes = inputs.spans.sum(1, dtype=int)
    expected_count = np.count_nonzero(context_sizes) if case.is_cbow else context_sizes.sum()
    assert prediction_count == pytest.approx(expected_count, rel=0.02)


class GloveInputs:
    """Random arguments for the GloVe kernels, and the reference's results for them.

    No row occurs in two records, so the order of the updates does not matter.
    """

    def __init__(self, dim):
        random = np.random.default_rng(dim)
        row_count = 4 * GLOVE_WORD_COUNT
        self.width = triton.cdiv(dim + 1, LANES) * LANES  # a vector, its bias, and padding
        self.slots = random.permutation(row_count).reshape(-1, 4).astype(np.int32)
        self.rows = np.zeros((row_count, self.width), np.float32)
        self.rows[:, : dim + 1] = random.random((row_count, dim + 1)) / dim**0.5

        self.records = np.empty(GLOVE_WORD_COUNT, RECORD)
        self.records["word"] = random.permutation(GLOVE_WORD_COUNT)
        self.records["context"] = random.permutation(GLOVE_WORD_COUNT)
        self.records["count"] = random.lognormal(1, 2, GLOVE_WORD_COUNT)

        self.expected_rows = self.rows.astype(np.float64)
        self.expected_loss = reference.train_glove(
            self.expected_rows,
            self.slots,
            self.records,
            dim,
            GLOVE_X_MAX,
            GLOVE_ALPHA,
            GLOVE_LEARNING_RATE,
        )


@pytest.mark.parametrize("dim", [1, 7, 50])
def test_the_cpu_glove_kernel_matches_the_reference(dim):
    inputs = GloveInputs(dim)
    counts = inputs.records["count"]

    loss = cpu_glove.train_records(
        matrices=tuple(np.split(inputs.rows, [0, 70])),  # views, of which the first is empty
        slots=inputs.slots,
        records=inputs.records,
        targets=np.log(counts),
        weights=np.minimum(counts / GLOVE_X_MAX, 1) ** GLOVE_ALPHA,
        dim=dim,
        learning_rate=GLOVE_LEARNING_RATE,
        trainable=(True, True),
    )

    np.testing.assert_allclose(inputs.rows, inputs.expected_rows, atol=1e-5)
    assert loss == pytest.approx(inputs.expected_loss, rel=1e-4)


@pytest.mark.parametrize("dim", [1, 7, 50])
def test_the_gpu_glove_kernel_matches_the_reference(copy_to_device, dim):
    inputs = GloveInputs(dim)
    rows = copy_to_device(inputs.rows)
    loss = copy_to_device(np.zeros(1, np.float32))

    gpu_glove.train_records[GRID](
        matrix=rows,
        split=len(rows),
        gap=0,
        slots=copy_to_device(inputs.slots),
        record_counts=copy_to_device(np.zeros(GLOVE_WORD_COUNT, np.float32)),
        losses=loss,
        records=copy_to_device(inputs.records.view(np.int32)),
        count=len(inputs.records),
        dim=dim,
        x_max=GLOVE_X_MAX,
        alpha=GLOVE_ALPHA,
        rate=GLOVE_LEARNING_RATE,
        word_factor=1.0,
        context_factor=1.0,
        contention=0.0,
        WIDTH=inputs.width,
        COLUMNS=64,
        TILE=16,
    )

    np.testing.assert_allclose(rows.cpu(), inputs.expected_rows, atol=4e-3)
    assert loss.item() == pytest.approx(inputs.expected_loss, rel=1e-4)


def create_row_transfers(tables):
    """Return each implementation that can run on the device of `tables`."""
    transfers = [GpuRowTransfer(tables)]
    if not tables.world.has_gpu:
        transfers.append(CpuRowTransfer(tables, thread_count=2))
    return transfers


@pytest.mark.parametrize("replica_count", [2, 8, 32])
def test_the_damped_deltas_of_replicas_sum_to_the_delta_of_sequential_sgd(world, replica_count):
    """The loss is quadratic, so both deltas have a closed form."""
    row_count = 20
    width = 16
    generator = torch.Generator().manual_seed(0)
    eigenvectors = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    eigenvalues = torch.tensor([50.0, 3.0] + [0.05] * (width - 2))
    offsets_from_optimum = torch.randn(row_count, width, generator=generator)
    exposures = torch.logspace(-3, 3, row_count)  # each row's update count times the learning rate

    def compute_sgd_deltas(row_exposures):
        converged_fractions = -torch.expm1(-row_exposures[:, None] * eigenvalues)
        return (offsets_from_optimum @ eigenvectors * converged_fractions) @ eigenvectors.T

    # The rows belong to the second table. The first has another Hessian, which must not be used.
    hessian_factor = (eigenvectors * eigenvalues.sqrt()).T
    curvatures = Curvatures.from_factors([eigenvectors, hessian_factor], width)
    damping = Damping(
        frequencies=exposures.to(world.device),
        table_indices=torch.ones(row_count, dtype=torch.uint8, device=world.device),
        curvatures=Curvatures._make(tensor.to(world.device) for tensor in curvatures),
        exposure=1.0,
        replica_count=replica_count,
    )
    tables = ShardedTables(world, [TableSpec("any", 1, 0)], StorageSpec(width, "sgd"), 0)
    expected = compute_sgd_deltas(exposures)

    for transfer in create_row_transfers(tables):
        deltas = compute_sgd_deltas(exposures / replica_count).to(world.device)
        transfer.compute_damped_deltas(deltas, torch.zeros_like(deltas), damping)
        torch.testing.assert_close(replica_count * deltas.cpu(), expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0), ("bf16", 2**-7)])
def test_gathered_rows_can_be_subtracted_as_deltas(world, precision, tolerance):
    storage = StorageSpec(24, "sgd", output_precision=precision)
    tables = ShardedTables(world, [TableSpec("any", 99, 1)], storage, 0)
    indices = torch.tensor([7, 3, 7, 90] * 30, device=world.device)

    for transfer in create_row_transfers(tables):
        initial_weight = tables.local_weight.clone()

        gathered_rows = transfer.gather_rows(indices)
        float_rows = transfer.acquire_buffer(len(indices))[: len(indices)]
        transfer.copy_to_float32(gathered_rows, float_rows)
        torch.testing.assert_close(float_rows, initial_weight[indices], rtol=tolerance, atol=0)

        transfer.subtract_deltas(indices, gathered_rows)
        expected_weight = initial_weight.index_add(0, indices, -float_rows)
        torch.testing.assert_close(tables.local_weight, expected_weight)
