"""A parallel `map` that runs ahead of its consumer in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_with_prefetch[In, Out](
    function: Callable[[In], Out], items: Iterable[In], thread_count: int
) -> Iterator[Out]:
    """Yield `function(item)` for each item in order, computing later results on worker threads.

    Unlike `Executor.map`, this consumes `items` lazily, on the calling thread.

    Args:
        function: Called on the worker threads.
        items: The arguments for `function`.
        thread_count: The number of worker threads, and of results that are computed ahead. If it
            is 0, `function` runs on the calling thread.
    """
    if not thread_count:
        yield from map(function, items)
        return

    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
