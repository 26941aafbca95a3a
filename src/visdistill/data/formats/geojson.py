"""Scenes with GeoJSON polygons: one file for each scene, or files that cover them all."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.warp import transform

from visdistill.data.draft import Draft, Entry
from visdistill.data.finding.band_files import join_bands
from visdistill.data.finding.files import File
from visdistill.data.finding.folder import Folder, split_of_annotations
from visdistill.data.finding.naming import LABEL_COLUMNS, plain_words
from visdistill.data.finding.pairing import pair, report_singles
from visdistill.data.reading.header import Header
from visdistill.data.reading.objects import Box, Objects
from visdistill.data.reading.shapes import Polygon, Ring, Shapes, bounds_of
from visdistill.data.reading.text import fold, label_text, listing, mentions, read_json
from visdistill.errors import UserError, suggest
from visdistill.structures import TaskName


@dataclass
class _Layer:
    file: File
    crs: CRS | None
    names: list[str] = field(default_factory=list)
    polygons: list[list[np.ndarray]] = field(default_factory=list)
    """Rings of n×2 coordinates."""
    used: bool = False
    _projected: dict[str | None, tuple[list[list[np.ndarray]], np.ndarray]] = field(default_factory=dict)

    def over(self, header: Header) -> list[tuple[str, list[Ring]]]:
        """The polygons that touch an image, in its pixels."""
        if header.crs not in self._projected:
            polygons = self._project(header.crs)
            bounds = np.array([[*rings[0].min(0), *rings[0].max(0)] for rings in polygons]).reshape(-1, 4)
            self._projected[header.crs] = polygons, bounds
        polygons, bounds = self._projected[header.crs]
        near = np.flatnonzero(
            ((bounds[:, 2:] > header.bounds[:2]) & (bounds[:, :2] < header.bounds[2:])).all(1)
        )
        self.used |= bool(near.size)
        to_pixels = ~header.affine
        return [
            (
                self.names[index],
                [np.transpose(to_pixels @ tuple(ring.T)).tolist() for ring in polygons[index]],
            )
            for index in near
        ]

    def _project(self, crs: str | None) -> list[list[np.ndarray]]:
        if crs is None or not self.polygons:
            return self.polygons
        rings = [ring for polygon in self.polygons for ring in polygon]
        points = np.concatenate(rings)
        # GeoJSON is in longitude and latitude unless it says otherwise, but not every writer says so.
        source = self.crs or (CRS.from_epsg(4326) if (np.abs(points) <= (180, 90)).all() else crs)
        moved = np.transpose(transform(source, crs, *points.T))
        parts = iter(np.split(moved, np.cumsum([len(ring) for ring in rings])[:-1]))
        return [[next(parts) for _ in polygon] for polygon in self.polygons]


def read(folder: Folder, task: TaskName | None) -> Draft | None:
    files = folder.with_suffix(".geojson", ".json")
    files = [file for file in files if file.suffix == ".geojson" or mentions(file.path, "FeatureCollection")]
    if task == "classification" or not files:
        return None
    draft = Draft(task or "segmentation", "scenes with GeoJSON polygons")
    images = join_bands(folder.photos)
    pairs, single_images, single_files = pair(images, files)
    seen: dict[str, set[str]] = {}
    if pairs:
        for image, file in pairs:
            with draft.reading(file.name):
                layer = _layer(draft, file, folder.settings.column, "foreground", seen)
                _add(draft, image, [layer])
                _check_used(draft, layer)
        report_singles(draft, single_images, single_files, "GeoJSON file")
        return draft
    layers = []
    for file in files:
        with draft.reading(file.name):
            layers.append(
                _layer(
                    draft, file, folder.settings.column, "_".join(plain_words(file.stem)) or "foreground", {}
                )
            )
    for image in images:
        own = [
            layer
            for layer in layers
            if {split_of_annotations(layer.file), image.split}
            <= {None, image.split or split_of_annotations(layer.file)}
        ]
        with draft.reading(image.name):
            _add(draft, image, own, shared=True)
    for layer in layers:
        _check_used(draft, layer)
    return draft


def _add(draft: Draft, image: File, layers: list[_Layer], *, shared: bool = False) -> None:
    header = image.source.header()
    if shared and header.transform is None and len(draft.entries) > 0:
        raise UserError(
            "It is not georeferenced, so the polygons cannot be placed on it. Name a GeoJSON file like it."
        )
    by_layer = [(layer, layer.over(header)) for layer in layers]
    touching = [layer.file for layer, own in by_layer if own]
    if shared and not touching:
        draft.warn(
            image.name,
            "No polygon touches it, so it is left out. "
            "If it is all background, give it an empty GeoJSON file.",
        )
        return
    if len({split_of_annotations(file) for file in touching} - {None}) > 1:
        raise UserError(
            f"It has polygons of several splits ({listing(file.name for file in touching)}), but a scene "
            "belongs to one. Cut it into a scene for each, or put the polygons in one file."
        )
    polygons = [polygon for _, own in by_layer for polygon in own]
    file = touching[0] if touching else layers[0].file
    entry = Entry(
        image.name,
        image.source,
        None,
        image.split or (split_of_annotations(file) if shared else file.split),
        file.name,
    )
    if draft.task == "detection":
        edges = np.tile(header.size[::-1], 2)
        entry.label = Objects(
            [Box(name, tuple(np.clip(bounds_of(rings[0]), 0, edges).tolist())) for name, rings in polygons]
        )
    else:
        # Features have no order, and a lake must stay visible in the forest around it.
        polygons.sort(key=lambda polygon: -np.ptp(polygon[1][0], axis=0).prod())
        entry.label = Shapes([Polygon(rings, draft.code_of(name)) for name, rings in polygons])
    draft.entries.append(entry)


def _check_used(draft: Draft, layer: _Layer) -> None:
    if layer.polygons and not layer.used:
        draft.error(
            layer.file.name, "None of its polygons lies on its images. Save it in their CRS, or in EPSG:4326."
        )


def _layer(
    draft: Draft, file: File, column: str | None, default_name: str, seen: dict[str, set[str]]
) -> _Layer:
    document = read_json(file.path)
    features = document.get("features", [document])
    # Only the code is passed on: GDAL would fetch a CRS that is given as a URL.
    code = re.search(r"EPSG\D{1,8}?([0-9]{4,6})", str(document.get("crs")), re.IGNORECASE)
    layer = _Layer(file, CRS.from_epsg(int(code[1])) if code else None)
    column = _column(features, column, seen)
    flat = 0
    for place, feature in enumerate(features, start=1):
        value = (feature.get("properties") or {}).get(column) if column else default_name
        if value in (None, ""):
            raise UserError(f"Feature {place} has no {column!r}. Give every feature a class.")
        polygons = _polygons(feature.get("geometry") or {})
        flat += not polygons
        for rings in polygons:
            layer.names.append(label_text(value))
            layer.polygons.append([np.array([point[:2] for point in ring], float) for ring in rings])
    if flat:
        draft.warn(
            file.name, f"{flat:,} features are not polygons, so they are left out. Buffer points and lines."
        )
    return layer


def _polygons(geometry: dict[str, Any]) -> list[Any]:
    kind, coordinates = geometry.get("type"), geometry.get("coordinates")
    if kind == "GeometryCollection":
        return [rings for part in geometry["geometries"] for rings in _polygons(part)]
    return (
        [] if not coordinates else {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(str(kind), [])
    )


def _column(features: list[dict[str, Any]], given: str | None, seen: dict[str, set[str]]) -> str | None:
    """The property that holds the class, or `None` if all polygons are of one class.

    `seen` gathers each property's values over files, since one tile may well hold only one class.
    """
    values: dict[str, list[str]] = {}
    for feature in features:
        for key, value in (feature.get("properties") or {}).items():
            values.setdefault(key, []).append(str(value))
            seen.setdefault(key, set()).add(str(value))
    keys = {fold(key): key for key in values}
    if given is not None:
        if fold(given) == "none" or not features:
            return None
        if fold(given) not in keys:
            raise UserError(f"Its features have no property {given!r}. {suggest(given, values)}")
        return keys[fold(given)]
    if known := [keys[name] for name in LABEL_COLUMNS if name in keys]:
        return known[0]
    if others := [key for key, own in values.items() if len(seen[key]) > 1 and _may_be_class(key, own)]:
        raise UserError(
            f"It is unclear whether the class is in the property {listing(map(repr, others))}. "
            "Name it with `column` in the dataset YAML, or write `column: none` for one class."
        )
    return None


def _may_be_class(key: str, values: list[str]) -> bool:
    """Measures are not, and nor is an id unless features share it."""
    if re.search(r"id$|^id", key, re.IGNORECASE):
        real = [value for value in values if value != "None"]
        return 1 < len(set(real)) <= len(real) / 2
    return not re.search(r"area|len|height|perimeter", key, re.IGNORECASE)
