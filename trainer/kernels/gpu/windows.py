"""The GPU kernel for models that predict a word from the window around it.

A *tile* of consecutive words keeps its hidden vectors on the chip. Small matrix products score
them against the output rows of the surrounding words, and then against one set of negatives. Each
row's update is added to the table once per tile, atomically and without locks.

A `table` argument is the tuple (rows, frequencies, learning rate, contention), as
`kernels.gpu.rows` describes them. A `direction` is the negative gradient of the hidden vectors.
"""

import triton
import triton.language as tl

from .rows import add_rows, compute_damping, load_rows


@triton.jit
def _compute_window_mask(spans, centers, contexts, count):
    """Return [contexts, centers]: 1 where a context position is in a center's window."""
    left_spans = tl.load(spans + 2 * centers, centers < count, 0)[None, :]
    right_spans = tl.load(spans + 2 * centers + 1, centers < count, 0)[None, :]
    distance = contexts[:, None] - centers[None, :]
    return ((distance >= -left_spans) & (distance <= right_spans) & (distance != 0)).to(tl.float32)


@triton.jit
def _load_list_bounds(bounds, list_indices, mask):
    starts = tl.load(bounds + list_indices, mask, 0)
    return starts, (tl.load(bounds + list_indices + 1, mask, 0) - starts).to(tl.int32)


@triton.jit
def _load_vectors(table, words, mask, bounds, subwords, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Return each word's row in fp16, or with `subwords` the mean of its subwords' rows."""
    rows, _, _, _ = table
    if subwords is None:
        vectors = load_rows(rows, words, mask, WIDTH, COLUMNS)
    else:
        starts, lengths = _load_list_bounds(bounds, words, mask)
        vectors = tl.zeros([words.shape[0], COLUMNS], tl.float32)
        for index in range(tl.max(lengths)):
            slots = tl.load(subwords + starts + index, index < lengths, 0)
            vectors += load_rows(rows, slots, index < lengths, WIDTH, COLUMNS)
        vectors /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    return vectors.to(tl.float16)


@triton.jit
def _update_vectors(table, words, mask, bounds, subwords, direction, WIDTH: tl.constexpr):
    """Add the damped step along `direction` to every row that `_load_vectors` reads."""
    rows, frequencies, rate, contention = table
    if subwords is None:
        # The rows of the second matrix, which are trained in place, are too rare to need damping.
        damping = compute_damping(frequencies, words, mask & (words < rows[1]), contention)
        add_rows(rows, words, mask, direction * (rate * damping)[:, None], WIDTH)
    else:
        starts, lengths = _load_list_bounds(bounds, words, mask)
        for index in range(tl.max(lengths)):
            slots = tl.load(subwords + starts + index, index < lengths, 0)
            _update_vectors(table, slots, index < lengths, None, None, direction, WIDTH)


@triton.jit
def _train_outputs(
    hidden, direction, loss, table, slots, mask, weights, signs, WIDTH: tl.constexpr
):
    """Take a step of logistic regression of `hidden` on the output rows `slots`.

    `weights` is [hidden vectors, slots], and `signs` is 1 for positives and -1 for negatives.
    Updates the output rows, and returns `direction` and `loss` with their terms added.
    """
    outputs = _load_vectors(table, slots, mask, None, None, WIDTH, hidden.shape[1])
    probabilities = tl.sigmoid(tl.dot(hidden, tl.trans(outputs)) * signs)
    errors = (weights * (1 - probabilities) * signs).to(tl.float16)
    _update_vectors(table, slots, mask, None, None, tl.dot(tl.trans(errors), hidden), WIDTH)
    direction = tl.dot(errors, outputs, direction)
    return direction, loss - tl.sum(weights * tl.log(probabilities + 1e-5), 1)


@triton.jit
def _train_targets(
    hidden, direction, loss, table, targets, mask, weights, bounds, nodes, codes,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """`_train_outputs` on the targets' rows, or with `nodes` on their Huffman paths."""
    if nodes is None:
        direction, loss = _train_outputs(
            hidden, direction, loss, table, targets, mask, weights, 1.0, WIDTH
        )
    else:
        starts, lengths = _load_list_bounds(bounds, targets, mask)
        code = tl.load(codes + targets, mask, 0)
        root = tl.load(nodes + starts, mask, 0)
        for depth in range(tl.max(lengths)):
            slots = tl.load(nodes + starts + depth, depth < lengths, 0)
            is_node = (depth < lengths) & ((slots != root) | (depth == 0))
            signs = ((code >> depth & 1) * 2 - 1).to(tl.float32)[None, :]
            node_weights = tl.where(is_node[None, :], weights, 0)
            direction, loss = _train_outputs(
                hidden, direction, loss, table, slots, is_node, node_weights, signs, WIDTH
            )
    return direction, loss


@triton.jit(do_not_specialize=["window", "draws", "split", "gap"])
def train_tiles(
    matrix, split, gap, frequencies, losses, inputs, spans, targets, negatives, word_count,
    subword_bounds, subwords, path_bounds, nodes, codes,
    window, draws, negative_weight, input_rate, output_rate, input_contention, output_contention,
    IS_CBOW: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Take one SGD step per tile of the subsampled text.

    Args:
        matrix, split, gap: The `rows` of `kernels.gpu.rows`.
        frequencies: For each slot, its row's updates per word of text.
        losses: [2], to which the summed loss and the number of predictions are added.
        inputs: For each word, its input slot, or with `subwords` the index of its list.
        spans: [words, 2]: how far each word's window extends to the left and right.
        targets: For each word, its output slot, or with `nodes` the index of its path.
        negatives: [tiles, draws] slots. Each prediction weights them by `negative_weight`.
        word_count: A pointer to the number of words, which only the device knows.
        subword_bounds, subwords: The lists of slots whose means are the input vectors, or None.
        path_bounds, nodes, codes: The paths of hierarchical softmax and their bits, or None.
        BLOCK: The number of context or output rows processed at once.
    """
    rows = (matrix, split, gap)
    input_table = (rows, frequencies, input_rate, input_contention)
    output_table = (rows, frequencies, output_rate, output_contention)
    count = tl.load(word_count).to(tl.int32)
    # Each program trains a contiguous range, so that concurrent tiles rarely share a topic's words.
    words_per_program = tl.cdiv(tl.cdiv(count, TILE), tl.num_programs(0)) * TILE
    loss = tl.zeros([TILE], tl.float32)
    total_predictions = tl.zeros([TILE], tl.float32)
    program_start = tl.program_id(0) * words_per_program
    program_stop = tl.minimum((tl.program_id(0) + 1) * words_per_program, count)
    for start in range(program_start, program_stop, TILE):
        positions = start + tl.arange(0, TILE)
        context_start = tl.maximum(start - window, 0)
        context_stop = tl.minimum(start + TILE + window, count)
        direction = tl.zeros([TILE, COLUMNS], tl.float32)
        predictions = tl.zeros([TILE], tl.float32)

        if IS_CBOW:  # the mean of a window's input vectors predicts its center
            context_sums = tl.zeros([TILE, COLUMNS], tl.float32)
            context_sizes = tl.zeros([TILE], tl.float32)
            for block_start in range(context_start, context_stop, BLOCK):
                nearby = block_start + tl.arange(0, BLOCK)
                mask = nearby < context_stop
                in_window = _compute_window_mask(spans, positions, nearby, count)
                words = tl.load(inputs + nearby, mask, 0)
                vectors = _load_vectors(
                    input_table, words, mask, subword_bounds, subwords, WIDTH, COLUMNS
                )
                context_sums = tl.dot(tl.trans(in_window.to(tl.float16)), vectors, context_sums)
                context_sizes += tl.sum(in_window, 0)
            hidden = (context_sums / tl.maximum(context_sizes, 1)[:, None]).to(tl.float16)
            predictions = tl.minimum(context_sizes, 1)
            diagonal = tl.where(positions[:, None] == positions[None, :], predictions[:, None], 0)
            centers = tl.load(targets + positions, positions < count, 0)
            direction, loss = _train_targets(
                hidden, direction, loss, output_table, centers, positions < count, diagonal,
                path_bounds, nodes, codes, WIDTH,
            )  # fmt: skip
        else:  # each word's input vector predicts the center of every window that it is in
            tile_words = tl.load(inputs + positions, positions < count, 0)
            hidden = _load_vectors(
                input_table, tile_words, positions < count, subword_bounds, subwords, WIDTH, COLUMNS
            )
            for block_start in range(context_start, context_stop, BLOCK):
                nearby = block_start + tl.arange(0, BLOCK)
                mask = nearby < context_stop
                in_window = _compute_window_mask(spans, nearby, positions, context_stop)
                centers = tl.load(targets + nearby, mask, 0)
                predictions += tl.sum(in_window, 1)
                direction, loss = _train_targets(
                    hidden, direction, loss, output_table, centers, mask, in_window,
                    path_bounds, nodes, codes, WIDTH,
                )  # fmt: skip

        if nodes is None:
            for block_start in range(0, draws, BLOCK):
                draw_indices = block_start + tl.arange(0, BLOCK)
                mask = draw_indices < draws
                tile_negatives = negatives + tl.cast(start // TILE, tl.int64) * draws
                slots = tl.load(tile_negatives + draw_indices, mask, 0)
                weights = predictions[:, None] * tl.where(mask, negative_weight, 0)[None, :]
                direction, loss = _train_outputs(
                    hidden, direction, loss, output_table, slots, mask, weights, -1.0, WIDTH
                )

        if IS_CBOW:
            for block_start in range(context_start, context_stop, BLOCK):
                nearby = block_start + tl.arange(0, BLOCK)
                mask = nearby < context_stop
                in_window = _compute_window_mask(spans, positions, nearby, count)
                words = tl.load(inputs + nearby, mask, 0)
                context_direction = tl.dot(in_window.to(tl.float16), direction.to(tl.float16))
                _update_vectors(
                    input_table, words, mask, subword_bounds, subwords, context_direction, WIDTH
                )
        else:
            _update_vectors(
                input_table, tile_words, positions < count, subword_bounds, subwords, direction,
                WIDTH,
            )  # fmt: skip
        total_predictions += predictions
    tl.atomic_add(losses, tl.sum(loss), sem="relaxed")
    tl.atomic_add(losses + 1, tl.sum(total_predictions), sem="relaxed")
