"""Describing how a job would run on a number of GPUs. It needs no GPU."""

from collections.abc import Iterator

from ..sharding.errors import UserError
from ..sharding.planner import Placement
from ..trainer.engine.preparing import prepare_next_job
from ..trainer.tasks.model import ModelDefinition
from ..trainer.tasks.performance import GPUS_PER_HOST, Estimate, Workload, estimate_step

_MIN_USEFUL_SPEEDUP = 1.2
_ADAM_BYTES_PER_PARAMETER = 12  # its value and its two moments


def describe_plan(
    model: ModelDefinition, gpu_count: int, gpu_bytes: float, host_bytes: float
) -> Iterator[str]:
    """Prepare the data, and yield the lines of the plan.

    Args:
        model: The model with the user's config.
        gpu_count: The number of ranks.
        gpu_bytes: The GPU memory of each rank.
        host_bytes: The host memory of each rank.

    Raises:
        UserError: If the job would not fit.
    """
    start = prepare_next_job(model)
    workload = start.model.estimate_workload(start.data, gpu_count)
    estimate = estimate_step(workload, gpu_count)
    placement = estimate.plan.compute_placement(host_bytes, gpu_bytes)
    kind = start.model.config.model.kind
    yield f"{kind} on {gpu_count:,} GPU(s), {workload.batch_size:,} examples a step"
    yield from _describe_tables(workload, estimate, placement)
    yield from _describe_resources(workload, estimate, placement)
    if placement.cache_fraction:
        yield "Tables on the host are slower. More GPUs would hold them."
        return
    yield f"predicted on H100s: {estimate.examples_per_second:,.0f} examples/s"

    def estimate_alternative(count: int) -> Estimate | None:
        """Return None if the tables do not fit `count` GPUs."""
        alternative = estimate_step(start.model.estimate_workload(start.data, count), count)
        try:
            is_cached = alternative.plan.compute_placement(host_bytes, gpu_bytes).cache_fraction
        except UserError:
            return None
        return None if is_cached else alternative

    for exponent in range((gpu_count - 1).bit_length()):
        smaller = estimate_alternative(1 << exponent)
        if smaller and not _is_useful_speedup(smaller, estimate):
            yield f"More ranks do not help: {_describe_alternative(smaller)}"
            return
    larger = estimate_alternative(2 * gpu_count)
    if larger and not _is_useful_speedup(estimate, larger):
        yield f"More ranks would not help: {_describe_alternative(larger)}"


def _describe_tables(workload: Workload, estimate: Estimate, placement: Placement) -> Iterator[str]:
    plan = estimate.plan
    location = "GPU"
    if placement.cache_fraction:
        location = f"host, {placement.cache_fraction:.1%} cached"
    for name, layout in plan.layouts.items():
        sharding = "replicated" if name in plan.replicated_tables else "row-wise"
        if name in estimate.owner_pooled and not placement.cache_fraction:
            sharding += ", lists summed by the owners"
        yield (
            f"  {name}: {layout.size:,} x {plan.storages[name].dim}, {sharding} ({location}), "
            f"{len(plan.slices[name]):,} rows a rank, "
            f"{workload.distinct_row_counts[name]:,.0f} a step"
        )


def _describe_resources(
    workload: Workload, estimate: Estimate, placement: Placement
) -> Iterator[str]:
    plan = estimate.plan
    yield (
        f"memory per rank: {_format_bytes(placement.gpu_bytes)} of tables and "
        f"{_format_bytes(plan.storage.step_bytes)} a step on the GPU, "
        f"{_format_bytes(placement.host_bytes)} on the host"
    )
    dense_bytes = _ADAM_BYTES_PER_PARAMETER * workload.dense_parameter_count
    yield f"checkpoint: {_format_bytes(plan.checkpoint_bytes + dense_bytes)}"
    link = "NVLink" if plan.rank_count <= GPUS_PER_HOST else "InfiniBand"
    yield (
        f"exchanged per rank and step: {_format_bytes(estimate.traffic_bytes)}, "
        f"{1000 * estimate.transfer_seconds:,.2f} ms over {link}; "
        f"compute: {1000 * estimate.compute_seconds:,.2f} ms"
    )


def _is_useful_speedup(smaller: Estimate, larger: Estimate) -> bool:
    return larger.examples_per_second >= _MIN_USEFUL_SPEEDUP * smaller.examples_per_second


def _describe_alternative(estimate: Estimate) -> str:
    return (
        f"{estimate.plan.rank_count:,} GPU(s) would reach {estimate.examples_per_second:,.0f} "
        "examples/s. A larger train.batch_size would give each more to do."
    )


def _format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
