"""The hierarchy around a Zarr array, which must stay valid when the array is saved."""

import json
import posixpath
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lambdapack.storage.decoding import ENCODING_ATTRIBUTES
from lambdapack.storage.source import Shape
from lambdapack.storage.staging import INCOMPLETE, WRITE_ID

#: xarray's attribute for dimension names in Zarr 2.
DIMENSIONS_ATTRIBUTE = "_ARRAY_DIMENSIONS"
#: Holds the ID of the latest upload, and marks chunks that have no metadata yet as ours.
UPLOAD_MARKER = "lambdapack.partial"
MAX_CONSOLIDATION_ATTEMPTS = 20


@dataclass(frozen=True)
class ZarrNode:
    """The metadata document of an array or group."""

    path: str
    is_array: bool
    zarr_format: int
    document: dict[str, Any]


@dataclass(frozen=True)
class ArrayProperties:
    """What a new array inherits from the array that it replaces, and from its group."""

    zarr_format: int = 3
    attributes: dict[str, Any] | None = None
    dimension_names: tuple[str | None, ...] | None = None


def read_node(fs: Any, path: str) -> ZarrNode | None:
    for name in "zarr.json", ".zarray", ".zgroup":
        if (document := _read_json(fs, f"{path}/{name}")) is not None:
            is_array = name == ".zarray" or document.get("node_type") == "array"
            return ZarrNode(path, is_array, 3 if name == "zarr.json" else 2, document)
    return None


def has_array(fs: Any, root: str, name: str) -> bool:
    """Return whether there is an array to replace. Anything else that holds data is refused."""
    for ancestor in _read_ancestors(fs, root):
        if ancestor.is_array:
            raise FileExistsError(f"cannot write {name} inside the Zarr array {ancestor.path}")
    if (node := read_node(fs, root)) and node.is_array:
        return True
    listing = fs.ls(root, detail=False) if fs.exists(root) else []
    # The listing of a file is the file itself, and that of a directory marker ends in a slash.
    if root in listing and fs.isfile(root):
        raise FileExistsError(f"{name} is a file and not a Zarr array, so it is never replaced")
    entries = {entry.removeprefix(root).strip("/") for entry in listing} - {""}
    is_upload = UPLOAD_MARKER in entries and all(map(is_chunk_key, entries - {UPLOAD_MARKER}))
    if node or (entries and not is_upload):
        raise FileExistsError(f"{name} is a directory but not an array, so it is never replaced")
    return False


def is_chunk_key(key: str) -> bool:
    parts = key.replace("/", ".").split(".")
    return all(part.isdecimal() for part in parts[parts[0] == "c" :])


def inherit_properties(fs: Any, root: str, shape: Shape) -> ArrayProperties:
    """Return the format, attributes and dimension names for an array of `shape` at `root`."""
    old, groups = read_node(fs, root), _read_ancestors(fs, root)
    zarr_format = old.zarr_format if old else groups[0].zarr_format if groups else 3
    # xarray opens a group only if every array in it has dimension names.
    generated_names = tuple(f"{posixpath.basename(root)}_dim_{n}" for n in range(len(shape)))
    if old is None:
        return ArrayProperties(zarr_format, {}, generated_names if groups else None)
    if zarr_format == 3:
        attributes = old.document.get("attributes") or {}
        names = old.document.get("dimension_names")
    else:
        attributes = _read_json(fs, f"{root}/.zattrs") or {}
        names = attributes.pop(DIMENSIONS_ATTRIBUTE, None)
    if names is not None:
        # Other arrays may share a name, and then must agree on its length.
        old_axes = dict(enumerate(zip(names, old.document["shape"])))
        names = tuple(
            old_axes[axis][0]
            if axis in old_axes and (old_axes[axis][1] == size or not groups)
            else generated_names[axis]
            for axis, size in enumerate(shape)
        )
    excluded = (*ENCODING_ATTRIBUTES, WRITE_ID, INCOMPLETE)
    attributes = {key: value for key, value in attributes.items() if key not in excluded}
    return ArrayProperties(zarr_format, attributes, names)


def update_ancestors(fs: Any, root: str) -> None:
    """Create the groups between the array at `root` and its group, and reconsolidate metadata."""
    import zarr

    if groups := _read_ancestors(fs, root):
        store, parent = open_store(fs, groups[0].path), posixpath.dirname(root)
        options: dict[str, Any] = {"zarr_format": groups[0].zarr_format, "use_consolidated": False}
        with suppress(zarr.errors.ContainsGroupError):  # A concurrent save created it.
            zarr.open_group(store, path=parent.removeprefix(groups[0].path), mode="a", **options)
    for group in groups:
        if group.document.get("consolidated_metadata") or (
            group.zarr_format == 2 and fs.isfile(f"{group.path}/.zmetadata")
        ):
            _consolidate_group(fs, group)


def open_store(fs: Any, path: str) -> Any:
    from fsspec.implementations.local import LocalFileSystem
    from zarr.storage import FsspecStore, LocalStore

    if isinstance(fs, LocalFileSystem):
        return LocalStore(path)
    return FsspecStore.from_mapper(fs.get_mapper(path))


def _consolidate_group(fs: Any, group: ZarrNode) -> None:
    import zarr

    zarr_format: Any = group.zarr_format

    def describe_members(use_consolidated: bool) -> dict[str, Any]:
        fs.invalidate_cache()
        store = open_store(fs, group.path)
        root = zarr.open_group(
            store, mode="r", zarr_format=zarr_format, use_consolidated=use_consolidated
        )
        members = root.members(max_depth=None, use_consolidated_for_children=use_consolidated)
        return {name: node.attrs.get(WRITE_ID) for name, node in members}

    # Zarr warns of staging directories, and of consolidation itself.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for _ in range(MAX_CONSOLIDATION_ATTEMPTS):
            fs.invalidate_cache()
            zarr.consolidate_metadata(open_store(fs, group.path), zarr_format=zarr_format)
            # A concurrent save may have finished between the listing and the write.
            if describe_members(True) == describe_members(False):
                return


def _read_ancestors(fs: Any, root: str) -> list[ZarrNode]:
    """Read the nodes above `root`, nearest first. A group yet to be created has no document."""
    parts = root.split("/")
    paths = [path for n in range(len(parts) - 1, 0, -1) if (path := "/".join(parts[:n]))]
    if nodes := [node for path in paths if (node := read_node(fs, path))]:
        return nodes
    if not (group_path := next((path for path in paths[:-1] if path.endswith(".zarr")), None)):
        return []
    array = read_node(fs, root)
    return [ZarrNode(group_path, False, array.zarr_format if array else 3, {})]


def _read_json(fs: Any, path: str) -> dict[str, Any] | None:
    # Credentials may be limited to a prefix, and then cannot read above it.
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        if isinstance(document := json.loads(fs.cat_file(path)), dict):
            return document
    return None
