"""Pytrees of arrays in safetensors files, with a checksum. Opening one executes no code."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from v2xlab.core.errors import InputError
from v2xlab.core.files import write_atomically

Tree = TypeVar("Tree")

# An array's key is its attribute path. These patterns match the paths of run formats 1 to 6.
_LEGACY_KEY_PATTERNS = {
    r"^0\.result\.": "0.network.",
    r"^0\.learner\.updates$": "0.learner.update_count",
    r"^0\.replay\.added$": "0.replay.added_count",
    r"^0\.replay\.stored\.choice$": "0.replay.stored.action",
    r"^0\.reward_spread$": "0.reward_std",
    r"\bhyper\.layers\.": "hypernetwork.layers.",
    r"\bactor\.first\.": "actor.input_block.",
    r"\bactor\.last\.": "actor.output_block.",
    r"\bexchanges(\.\d+)\.speak\.": r"rounds\1.message_encoder.",
    r"\bexchanges(\.\d+)\.listen\.": r"rounds\1.message_decoder.",
    r"\bexchanges(\.\d+)\.mix\.": r"rounds\1.update.",
    r"\bexchanges(\.\d+)\.query\.": r"rounds\1.query.",
}


def save_tree(path: Path, tree: Any, metadata: Mapping[str, Any]) -> None:
    """Write the arrays of `tree`, which may be PRNG keys, and JSON `metadata`, atomically."""
    arrays = {
        key: np.asarray(jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf, order="C")
        for key, leaf in _map_keys_to_arrays(tree).items()
    }
    # A single entry, because safetensors writes several in a random order.
    header = json.dumps({"notes": metadata, "sha256": _compute_checksum(arrays, metadata)})
    write_atomically(path, safetensors.numpy.save(arrays, {"v2xlab": header}))


def load_tree(path: Path, layout: Tree) -> tuple[Tree, dict[str, Any]]:
    """Return the stored pytree and its metadata.

    `layout` gives the structure, the shapes and dtypes, and the leaves that are not arrays.
    """
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["v2xlab"])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = dict(header["notes"])
        is_intact = header["sha256"] == _compute_checksum(arrays, metadata)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged and cannot be read: {error}") from None
    if not is_intact:
        raise InputError(f"{path} is damaged: its checksum does not match.")
    if "episode" not in metadata:  # A checkpoint of formats 1 to 6 counts episodes in its state.
        metadata["episode"] = int(arrays.pop("0.episodes", arrays.get("0.replay.added", 0)))
    expected = _map_keys_to_arrays(layout)
    arrays = {key if key in expected else _migrate_key(key): x for key, x in arrays.items()}
    if jax.tree.map(_describe_data, arrays) != jax.tree.map(_describe_data, expected):
        raise InputError(f"{path} is damaged: its arrays do not fit the run's settings.")
    leaves = [
        jax.random.wrap_key_data(arrays[key], dtype=x.dtype) if _is_prng_key(x) else arrays[key]
        for key, x in expected.items()
    ]
    structure, static = eqx.partition(layout, is_array_leaf)
    tree = jax.tree.unflatten(jax.tree.structure(structure), jax.device_put(leaves))
    return eqx.combine(tree, static), metadata


def is_array_leaf(leaf: Any) -> bool:
    """Return whether `leaf` is an array, or the `jax.ShapeDtypeStruct` of one."""
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _migrate_key(key: str) -> str:
    for pattern, replacement in _LEGACY_KEY_PATTERNS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _map_keys_to_arrays(tree: Any) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(eqx.filter(tree, is_array_leaf)):
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        # Keys of a dict that contain dots can make two paths equal.
        arrays[f"{key}#{len(arrays)}" if key in arrays else key] = leaf
    return arrays


def _is_prng_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _describe_data(array: Any) -> tuple:
    data = jax.eval_shape(jax.random.key_data, array) if _is_prng_key(array) else array
    return data.shape, data.dtype


def _compute_checksum(arrays: Mapping[str, NDArray], metadata: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(metadata).encode())
    for key in sorted(arrays):
        digest.update(key.encode())
        digest.update(arrays[key].ravel().view(np.uint8).data)
    return digest.hexdigest()
