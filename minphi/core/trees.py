"""Arrays nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any  # a leaf of any type, or trees in a tuple, list or dict


def tree_map(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if not isinstance(tree, tuple | list) or _is_numbers(tree):
        return function(tree)
    items = [tree_map(function, item) for item in tree]
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)


def leaves(tree: Tree) -> list[Tree]:
    found: list[Tree] = []
    tree_map(found.append, tree)
    return found


def nesting_of(tree: Tree) -> Tree:
    """The tree with None for each leaf, so that it keeps no array alive."""
    return tree_map(lambda _: None, tree)


def rebuilt(tree: Tree, new_leaves: Iterable[Tree]) -> Tree:
    supply = iter(new_leaves)
    return tree_map(lambda _: next(supply), tree)


def leaves_like(model: Tree, tree: Tree) -> list[Tree] | None:
    """What `tree` has in the place of each of `model`'s leaves; None if it is nested otherwise."""
    if isinstance(model, dict):
        if not isinstance(tree, dict) or tree.keys() != model.keys():
            return None
        parts = [leaves_like(model[key], tree[key]) for key in model]
    elif not isinstance(model, tuple | list) or _is_numbers(model):
        return [tree]
    elif isinstance(tree, tuple | list) and len(tree) == len(model):
        parts = list(map(leaves_like, model, tree))
    else:
        return None
    return None if None in parts else [leaf for part in parts for leaf in part or ()]


def _is_numbers(tree: Tree) -> bool:
    """A list of plain numbers is one array, as it is to an op."""
    if not isinstance(tree, list) or not tree:
        return False
    return all(type(item) in (int, float, bool) or _is_numbers(item) for item in tree)
