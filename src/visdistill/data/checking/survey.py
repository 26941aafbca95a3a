"""Reading every image and mask once, and remembering what was found."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from visdistill import console, files
from visdistill.data import limits
from visdistill.data.checking.alignment import label_orientation
from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.settings import Settings
from visdistill.data.items import read_mask
from visdistill.data.reading.header import FileError, Header, blaming
from visdistill.data.reading.masks import WHITE, Codes, Mask, opacity
from visdistill.data.reading.sources import stamp
from visdistill.errors import UserError
from visdistill.structures import Window

_MEMO_FORMAT = 4
_VALUES_AT_ONCE = 2**24
_ENTRIES_A_JOB = 16


@dataclass(slots=True)
class Findings:
    """One image and its mask. Nodata pixels are not counted."""

    header: Header
    label_orientation: int
    image_digest: str = ""
    pixels: int = 0
    sums: list[float] = field(default_factory=list)
    squares: list[float] = field(default_factory=list)
    mask_digest: str = ""
    counts: dict[int, int] = field(default_factory=dict)
    """Pixels of each stored mask value."""
    edge_greys: int = 0
    """Pixels on a slope from black to white."""
    in_colour: bool = False
    palette: dict[int, int] = field(default_factory=dict)
    mask_nodata: int | None = None


Surveyed = list[tuple[Entry, Findings]]
_MEMO = TypeAdapter(dict[str, Findings])


def survey(draft: Draft, settings: Settings, memo: Path | None, threads: bool) -> Surveyed:
    """The readable entries with their findings. The others become problems of the draft."""
    known: dict[str, Findings] = {}
    if memo is not None:
        # A damaged memo only costs the time of reading the files again.
        with suppress(OSError, ValidationError):
            known = _MEMO.validate_json(memo.read_bytes())

    def job(entries: list[Entry]) -> list[tuple[str, Findings | FileError]]:
        results: list[tuple[str, Findings | FileError]] = []
        for entry in entries:
            try:
                with blaming(entry.name):
                    key = _key(entry, settings) if memo else ""
                    results.append((key, known.get(key) or _examine(entry, settings)))
            except FileError as error:
                results.append(("", error))
        return results

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    step = max(1, min(_ENTRIES_A_JOB, len(draft.entries) // (4 * cores)))
    jobs = [draft.entries[start : start + step] for start in range(0, len(draft.entries), step)]
    surveyed, seen = [], {}
    pool = ThreadPoolExecutor(min(cores, 8))
    try:
        results = (result for batch in (pool.map if threads else map)(job, jobs) for result in batch)
        tracked = console.track(results, "Checking", len(draft.entries))
        for entry, (key, result) in zip(draft.entries, tracked, strict=True):
            if isinstance(result, FileError):
                draft.error(result.file, result.message)
            else:
                surveyed.append((entry, result))
                seen[key] = result
    finally:
        pool.shutdown(cancel_futures=True)
    if memo is not None and seen.keys() != known.keys():
        with files.atomic(memo, durable=False) as partial:
            partial.write_bytes(_MEMO.dump_json(seen))
    return surveyed


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _key(entry: Entry, settings: Settings) -> str:
    mask = entry.label.stamp() if isinstance(entry.label, Mask) else None
    stamps = [stamp(path) for path in entry.image.paths]
    return digest_of(_MEMO_FORMAT, stamps, mask, entry.stated_size, settings.nodata, settings.labels_on)


def _examine(entry: Entry, settings: Settings) -> Findings:
    image, label = entry.open()
    header = image.header()
    mask = label if isinstance(label, Mask) else None
    with blaming(entry.label_file or entry.name):
        found = Findings(header, label_orientation(entry, header, mask, settings))
    image_digest = hashlib.sha1(repr(header.size).encode(), usedforsecurity=False)
    mask_digest = hashlib.sha1(usedforsecurity=False)
    moments, counts = np.zeros((len(header.bands), 2)), Counter[int]()
    for window in _blocks(header):
        pixels, valid = image.read(header, window, settings.nodata)
        image_digest.update(np.ascontiguousarray(pixels).data)
        valid = None if valid is None or valid.all() else valid
        moments += [_moments(band if valid is None else band[valid]) for band in pixels]
        found.pixels += pixels[0].size if valid is None else int(valid.sum())
        if mask is not None:
            with blaming(entry.label_file or entry.name):
                codes = read_mask(mask, header.size, window, found.label_orientation)
                mask_digest.update(np.ascontiguousarray(codes.values).data)
                counts.update(_count(codes.values if valid is None else codes.values[valid]))
                _check_variety(len(counts), codes.in_colour)
                found.edge_greys += _edge_greys(codes, counts)
    found.image_digest = image_digest.hexdigest()
    found.sums, found.squares = moments.T.tolist()
    if not np.isfinite(moments).all() or moments[:, 1].max() > 1e60:
        raise UserError("It holds values too large to be real. Give its `nodata` value in the dataset YAML.")
    if mask is not None:
        found.mask_digest, found.counts, found.in_colour = (
            mask_digest.hexdigest(),
            dict(counts),
            codes.in_colour,
        )
        if codes.palette:
            found.palette = {
                index: int.from_bytes(codes.palette[3 * index : 3 * index + 3]) for index in counts
            }
        if codes.nodata is not None and math.isfinite(codes.nodata) and codes.nodata in counts:
            found.mask_nodata = int(codes.nodata)
    return found


def _edge_greys(codes: Codes, counts: Counter[int]) -> int:
    """How many pixels have both a darker and a lighter neighbour, in a mostly black and white mask."""
    levels = codes.values
    if len(counts) < 3:
        return 0
    if codes.in_colour:
        levels = (opacity(levels) if max(counts) > WHITE else levels & 0xFF).astype(np.uint8)
    elif not counts[255] or 2 * (counts[0] + counts[255]) < counts.total():
        return 0
    grey = (levels > 0) & (levels < 255)
    if 2 * np.count_nonzero(grey) > grey.size:
        return 0
    rows, columns = np.nonzero(grey)
    padded, own = np.pad(levels, 1, mode="edge"), levels[grey]
    around = np.stack([padded[rows + down, columns + right] for down in range(3) for right in range(3)])
    return int(((around.min(axis=0) < own) & (own < around.max(axis=0))).sum())


def _check_variety(values: int, in_colour: bool) -> None:
    if in_colour and values > limits.MAX_MASK_COLOURS:
        raise UserError(
            f"It has more than {limits.MAX_MASK_COLOURS:,} colours, so it is a photo or a smoothed mask. "
            "Save masks as PNG without smoothing, or correct `labels` or `task` in the dataset YAML."
        )
    limits.check_classes(values)


def _blocks(header: Header) -> Iterator[Window | None]:
    """Windows of bounded memory that follow the file's own blocks, so that none is decoded twice."""
    height, width = header.size
    area = _VALUES_AT_ONCE // max(len(header.bands), 4)
    if header.block is None or height * width <= area:
        yield None
        return
    rows, columns = header.block
    columns = min(width, columns * max(1, area // (rows * columns)))
    rows = rows * (area // (rows * columns)) or max(1, area // columns)
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield Window(top, left, min(rows, height - top), min(columns, width - left))


def _histogram(values: np.ndarray) -> np.ndarray:
    # Several times faster than numpy's, and it lets other threads run.
    return np.array(Image.fromarray(values.reshape(1, -1)).histogram()) if values.size else np.zeros(256, int)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The sum of the values, and of their squares."""
    if values.dtype == np.uint8:
        histogram, levels = _histogram(values), np.arange(256)
        return float(histogram @ levels), float(histogram @ levels**2)
    with np.errstate(over="ignore"):
        return float(values.sum(dtype=np.float64)), float(np.square(values, dtype=np.float64).sum())


def _count(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8 or not values.size:
        histogram = _histogram(values)
        return {int(value): int(histogram[value]) for value in np.flatnonzero(histogram)}
    # Masks are long runs of one value, so it is much quicker to sort the runs than the pixels.
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, which = np.unique(flat[starts], return_inverse=True)
    totals = np.bincount(which, np.diff(starts, append=flat.size)).astype(int)
    return dict(zip(distinct.tolist(), totals.tolist(), strict=True))
