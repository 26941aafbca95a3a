"""Feeding images to a model for inference."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from visdistill.structures import Size

T = TypeVar("T")
R = TypeVar("R")

_PIXELS_A_BATCH = 2**19
_IMAGES_A_BATCH = 32


def read_ahead(read: Callable[[T], R], items: Iterable[T], ahead: int = 4) -> Iterator[R]:
    """`map`, with a few items decoded while the model works on earlier ones."""
    with ThreadPoolExecutor(ahead) as threads:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(threads.submit(read, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def batch_rows(size: Size) -> int:
    return max(1, min(_IMAGES_A_BATCH, _PIXELS_A_BATCH // math.prod(size)))
