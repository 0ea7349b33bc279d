"""Checks that a backup is whole, and that it is of the model which is about to load it."""

import re
import zlib
from typing import Any

import h5py
import keras
from keras.src.saving import saving_lib

from strategies.keras_support.adoption import optimizers_of
from strategies.keras_support.saving import whole_variables

# For each object in a file of weights, by its path there: its name, and its variables' shapes.
_Contents = dict[str, tuple[str, dict[str, tuple[int, ...]]]]


def checksum(path: str) -> int:
    """Returns the CRC-32 of a local file. HDF5 keeps none, so it would load flipped bits."""
    total = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total


def damage(path: str, expected_checksum: int | None) -> str | None:
    """Says what is wrong with a local file of weights, if anything is."""
    try:
        if expected_checksum is None:
            _stored(path)
        elif checksum(path) != expected_checksum:
            return "its weights are not the bytes that were written"
    except PermissionError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        return f"its weights cannot be read ({error})"
    return None


def require_same_model(model: keras.Model, path: str, folder: str) -> None:
    """Raises unless the file of weights at `path` holds what `model` would save.

    Keras loads any file that has what the model needs, and so takes the first layers of a deeper
    model. Reading the model's variables is a collective.
    """
    if difference := _difference(model, _stored(path)):
        raise ValueError(
            f"The backup in {folder!r} is of another model: {difference}. It has been kept. To "
            "resume it, build and compile the model as before. To train this model, give "
            "BackupAndRestore another folder, or delete that one."
        )


def _difference(model: keras.Model, stored: _Contents) -> str | None:
    own = _Recorder.of(model)
    optimizers = {optimizer.name: optimizer for optimizer in optimizers_of(model)}
    for path in sorted({*own, *stored}):
        (name, shapes), (stored_name, stored_shapes) = (
            contents.get(path, ("", {})) for contents in (own, stored)
        )
        if (path in own) != (path in stored):
            # Metrics have no weights in the file, and some are only made by the first step.
            if shapes or stored_shapes or re.search(r"(^|/)layers/[^/]+$", path):
                return f"only {'this model' if path in own else 'the backup'} has {path}"
        elif name in optimizers and stored_name and _unnumbered(name) != _unnumbered(stored_name):
            return f"its optimizer is {stored_name}, not {name}"
        elif shapes != stored_shapes and (name not in optimizers or optimizers[name].built):
            theirs, ours = (
                [each[key] for key in sorted(each, key=lambda key: (len(key), key))]
                for each in (stored_shapes, shapes)
            )
            return f"{path or 'the model'} has variables of shapes {theirs} there, and {ours} here"
    return None


def _unnumbered(name: str) -> str:
    """Drops the count that Keras adds to the name of a process's second object of a class."""
    return re.sub(r"_\d+$", "", name).lower()


def _stored(path: str) -> _Contents:
    contents: _Contents = {}

    def visit(place: str, group: Any) -> None:
        owner, _, last = place.rpartition("/")
        if last == "vars" and isinstance(group, h5py.Group):
            shapes = {key: v.shape for key, v in group.items() if isinstance(v, h5py.Dataset)}
            contents[owner] = str(group.attrs.get("name", "")), shapes

    with h5py.File(path) as file:
        file.visititems(visit)
    return contents


class _Shapes(dict[str, tuple[int, ...]]):
    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, tuple(keras.ops.convert_to_numpy(value).shape))


class _Recorder(saving_lib.H5IOStore):
    """Takes the place of a file of weights, and notes what Keras would write to it."""

    def __init__(self) -> None:
        self.contents: _Contents = {}

    @classmethod
    def of(cls, model: keras.Model) -> _Contents:
        recorder = cls()
        with whole_variables(model):
            saving_lib._save_state(model, recorder, None, "", set())
        return recorder.contents

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: dict[str, str] | None = None) -> _Shapes:
        self.contents[path] = (metadata or {}).get("name", ""), (shapes := _Shapes())
        return shapes
