"""Slow, direct implementations of the algorithms, against which the optimized ones are tested."""

from collections import Counter

import numpy as np
import torch

_ADAGRAD_EPSILON = 1e-8
_OUTPUTS_PER_TILE = 6  # the CPU kernel updates this many output rows at once


def apply_sparse_update(optimizer, weight, state, gradient, learning_rate):
    """Update a whole table in place, and return the optimizer's new state.

    Args:
        optimizer: "sgd", "adam", "adagrad" or "rowwise_adagrad".
        weight: The [rows, dim] table.
        state: The result of the previous call, or 0 in the first one.
        gradient: [rows, dim], with zeros in the rows that the batch did not read.
        learning_rate: The step size.
    """
    if optimizer == "sgd":
        weight -= learning_rate * gradient
        return state

    if optimizer == "adam":
        adam = state or torch.optim.SparseAdam([weight])
        adam.param_groups[0]["lr"] = learning_rate
        weight.grad = gradient.to_sparse(1)
        adam.step()
        return adam

    squares = gradient.square()
    if optimizer == "rowwise_adagrad":
        squares = squares.mean(1, keepdim=True)
    accumulator = state + squares
    weight -= learning_rate * gradient / (torch.sqrt(accumulator) + _ADAGRAD_EPSILON)
    return accumulator


def apply_logistic_update(
    weights,
    read_matrix,
    write_matrix,
    output_rows,
    pair_weights,
    labels,
    learning_rate,
    trainable=(True, True),
):
    """Take one SGD step of logistic regression in place, and return the loss.

    Args:
        weights: [rows, dim]. One matrix holds both the input rows and the output rows.
        read_matrix: [inputs, rows]. The input vectors are `read_matrix @ weights`.
        write_matrix: [inputs, rows]. How many times each row receives each input's update.
        output_rows: [outputs] indices into `weights`.
        pair_weights: Broadcastable to [inputs, outputs]. The weight of each pair in the loss.
        labels: Broadcastable to [outputs]. 1 for a positive and 0 for a negative.
        learning_rate: The step size.
        trainable: Whether to update the input rows, and whether to update the output rows.
    """
    inputs = read_matrix @ weights
    outputs = weights[output_rows]
    probabilities = 1 / (1 + np.exp(-inputs @ outputs.T))
    errors = learning_rate * pair_weights * (labels - probabilities)

    updates_inputs, updates_outputs = trainable
    if updates_inputs:
        weights += write_matrix.T @ errors @ outputs
    if updates_outputs:
        np.add.at(weights, output_rows, errors.T @ inputs)

    likelihoods = np.where(labels, probabilities, 1 - probabilities)
    return -(pair_weights * np.log(likelihoods)).sum()


def get_context_positions(center, span):
    """Return the positions around `center`. `span` counts those before it and those after it."""
    before, after = span.astype(int)
    return np.r_[center - before : center, center + 1 : center + 1 + after]


def iterate_window_inputs(row_count, rows_by_position, spans, compute_predictors):
    """Yield each window's `read_matrix` and `write_matrix` for `apply_logistic_update`.

    As in word2vec, each row that contributes to a mean receives the whole update of that mean.

    Args:
        row_count: The number of rows in the weight matrix.
        rows_by_position: For each word of the text, the rows whose mean is its vector.
        spans: [words, 2]. The number of context words before and after each word.
        compute_predictors: A linear map from a window's [context words, dim] vectors to the
            [inputs, dim] vectors that predict its center.
    """
    occurrences = np.array(
        [np.bincount(rows, minlength=row_count) for rows in rows_by_position], float
    )
    word_means = occurrences / occurrences.sum(1, keepdims=True)

    for center, span in enumerate(spans):
        context = get_context_positions(center, span)
        predictors = np.eye(len(context))
        if len(context):
            predictors = compute_predictors(predictors)
        yield predictors @ word_means[context], (predictors > 0) @ occurrences[context]


def train_skipgram(weights, input_rows, output_rows, spans, learning_rate, trainable):
    """Take one SGD step per window and tile of outputs, in place.

    Args:
        weights: [rows, dim], with both the input rows and the output rows.
        input_rows: [words]. The input row of each word of the text.
        output_rows: [words, outputs]. Each window's positive, then its negatives. A negative that
            equals the positive is ignored.
        spans: [words, 2]. The number of context words before and after each word.
        learning_rate: The step size.
        trainable: Whether to update the input rows, and whether to update the output rows.
    """
    labels = np.arange(output_rows.shape[1]) == 0
    windows = iterate_window_inputs(
        len(weights), input_rows[:, None], spans, lambda vectors: vectors
    )
    for inputs, outputs in zip(windows, output_rows, strict=True):
        is_used = labels | (outputs != outputs[0])
        for start in range(0, len(outputs), _OUTPUTS_PER_TILE):
            tile = slice(start, start + _OUTPUTS_PER_TILE)
            apply_logistic_update(
                weights,
                *inputs,
                outputs[tile],
                is_used[tile],
                labels[tile],
                learning_rate,
                trainable,
            )


def train_glove(rows, slots, records, dim, x_max, alpha, learning_rate):
    """Apply the update of Stanford's GloVe to each record in turn, in place. Returns the loss.

    Args:
        rows: [rows, width]. The first `dim` columns are a vector, and column `dim` is its bias.
        slots: [words, 4]. For each id, the indices into `rows` of its word row, its context row,
            and the Adagrad accumulators of those two.
        records: [records] of (word id, context id, co-occurrence count).
        dim: The length of a vector.
        x_max, alpha: A record's weight is min(count / x_max, 1) ** alpha.
        learning_rate: For the vectors. That of the biases is 1.
    """

    def apply_adagrad(slot, accumulator_slot, step):
        rows[slot, : dim + 1] -= step / np.sqrt(1 + rows[accumulator_slot, : dim + 1])
        rows[accumulator_slot, : dim + 1] += step**2

    loss = 0
    for word, context, count in records.tolist():
        word_slot, _, word_accumulator_slot, _ = slots[word]
        _, context_slot, _, context_accumulator_slot = slots[context]
        word_vector = rows[word_slot, :dim]
        context_vector = rows[context_slot, :dim]

        prediction = word_vector @ context_vector + rows[word_slot, dim] + rows[context_slot, dim]
        error = prediction - np.log(count)
        weighted_error = min(count / x_max, 1) ** alpha * error
        loss += weighted_error * error / 2

        word_step = weighted_error * np.append(learning_rate * context_vector, 1)
        context_step = weighted_error * np.append(learning_rate * word_vector, 1)
        apply_adagrad(word_slot, word_accumulator_slot, word_step)
        apply_adagrad(context_slot, context_accumulator_slot, context_step)
    return loss


def count_cooccurrences(lines, window):
    """Sum 1 / distance for each ordered pair of words that are at most `window` apart in a line."""
    counts = Counter()
    for line in lines:
        for right, word in enumerate(line):
            for left in range(max(right - window, 0), right):
                counts[word, line[left]] += 1 / (right - left)
                counts[line[left], word] += 1 / (right - left)
    return counts


def compute_sampled_softmax_loss(
    queries, positives, negatives, positive_ids, negative_ids, log_counts
):
    """Return the summed cross-entropy of each query's positive against the shared negatives.

    Args:
        queries: [batch, dim].
        positives: [batch, dim].
        negatives: [negatives, dim].
        positive_ids: [batch].
        negative_ids: [negatives]. A negative with the id of a query's positive is masked for it.
        log_counts: [negatives]. The logQ correction, which is subtracted from their logits.
    """
    positive_logits = (queries * positives).sum(1, keepdim=True)
    is_accidental_hit = positive_ids[:, None] == negative_ids
    negative_logits = queries @ negatives.T - log_counts
    negative_logits = negative_logits.masked_fill(is_accidental_hit, -torch.inf)

    logits = torch.cat([positive_logits, negative_logits], 1)
    return -logits.log_softmax(1)[:, 0].sum()
