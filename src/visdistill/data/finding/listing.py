"""From the DATA that the user gives to the files of the data set."""

import os
import re
from fnmatch import translate
from pathlib import Path

from visdistill.data.draft import UNLABELLED
from visdistill.data.finding.files import File, absolute, walk
from visdistill.data.finding.folder import Folder, name_in
from visdistill.data.finding.naming import (
    split_named,
    split_of_folder,
    words,
)
from visdistill.data.finding.settings import Places, Settings, find_settings, read_settings
from visdistill.errors import UserError


def list_source(source: Path, skip: set[str]) -> Folder:
    """`skip` holds the real paths of folders that are not part of the labelled data."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a data folder, a dataset YAML or an annotation file.")
    is_yaml = source.suffix.lower() in (".yaml", ".yml")
    if source.is_dir() or is_yaml:
        file = find_settings(source) if source.is_dir() else source
        settings = read_settings(file) if file else Settings()
        root = file.parent if file else source
        if settings.path:
            named = root / Path(settings.path.replace("\\", "/")).expanduser()
            # A YOLO file that travels with its data often names the folder where that once lay.
            if not named.is_dir() and not any(found.is_image for found in walk(root)):
                raise UserError(f"{file}: `path` is {settings.path!r}, which is not a folder. Correct it.")
            root = named if named.is_dir() else root
    else:
        file, settings, root = source, Settings(labels=[absolute(source)]), Path(absolute(source)).parent
        if File("", source.name).is_image or source.suffix.lower() in (
            ".zip",
            ".tar",
            ".gz",
            ".tgz",
            ".xlsx",
        ):
            raise UserError(
                f"{source} is not an annotation file. Give the unpacked folder of images and labels."
            )
        # As in annotations/train.json, whose images lie beside its folder.
        if not any(found.is_image for found in walk(root)):
            root = (
                root.parents[1] if root.parent.name.lower() in ("imagesets", "list", "lists") else root.parent
            )
    return _list_folder(root, settings, str(file or source), skip - {os.path.realpath(root)})


def _list_folder(root: Path, settings: Settings, settings_file: str, skip: set[str]) -> Folder:
    folder = Folder(Path(absolute(root)), settings, settings_file)
    files = {file.path: file for file in walk(root, skip)}
    for file in files.values():
        file.split = split_of_folder(file.folder)
    _split_by_prefix([file for file in files.values() if file.is_image])
    places = [("train", settings.train), ("val", settings.val), ("test", settings.test), (None, settings)]
    for split, named in (*places, (UNLABELLED, Places(images=settings.unlabelled))):
        for role, paths in (("labels", named.labels), ("images", named.images)):
            for given in paths:
                # Exporters name a test folder whether or not they wrote one.
                if split != "test" or "../" not in given or (root / given.replace("../", "")).exists():
                    _claim(files, folder, folder.place(given), split, role)
    named_images = any(
        file.role == "images" and file.is_image and file.split != UNLABELLED for file in files.values()
    )
    named_masks = any(file.role == "labels" and file.is_image for file in files.values())
    patterns = [
        translate(pattern.replace("\\", "/").rstrip("/") + end)
        for pattern in settings.exclude
        for end in ("", "/*")
    ]
    excluded = re.compile("|".join(patterns) or "(?!)")
    for file in files.values():
        if excluded.match(file.name) or excluded.match(file.base):
            continue
        if file.split == UNLABELLED:
            folder.unlabelled += [file] if file.is_image else []
        elif not file.is_image or file.role or not (named_masks if file.looks_like_mask else named_images):
            folder.files.append(file)
    return folder


def _split_by_prefix(images: list[File]) -> None:
    """Takes the splits from names such as train_1.png and val_1.png, if all images are named so."""
    splits = []
    for file in images:
        if file.split or not (split := split_named("".join(words(file.stem)[:1]))):
            return
        splits.append(split)
    if len(set(splits)) > 1:
        for file, split in zip(images, splits, strict=True):
            file.split = split


def _claim(files: dict[str, File], folder: Folder, place: str, split: str | None, role: str) -> None:
    """Marks the files at a place that the user has named."""
    if Path(place).is_dir():
        paths = [file.path for file in walk(Path(place))]
        # YOLO keeps labels beside the images, wherever those are.
        beside = Path("/labels".join(place.rsplit("/images", 1)))
        if not beside.is_relative_to(folder.root) and beside.is_dir():
            for file in walk(beside):
                files.setdefault(file.path, File(file.path, name_in(file.path, folder.root), split))
    else:
        paths = [place]
    for path in paths:
        file = files.get(path) or files.setdefault(path, File(path, name_in(path, folder.root)))
        # A folder that is named for both training and validation is training data, to be split.
        if file.role is None or split == UNLABELLED:
            file.split = split or file.split or split_of_folder(file.folder)
            file.named = path == place
            file.role = role if file.is_image or file.named or role == "labels" else None
