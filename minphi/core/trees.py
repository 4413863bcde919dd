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


def exact_reader(model: Tree) -> Callable[[Tree], list[Tree] | None]:
    """`leaves_like`, for trees with just the kinds of container and order of keys of `model`."""
    kind, is_dict = type(model), isinstance(model, dict)
    keys, size = list(model) if is_dict else [], len(model)
    spelled = None if all(type(key) is str for key in keys) else repr(keys)  # since 1 == True
    parts = [
        exact_reader(item)
        if isinstance(item, dict | tuple | list) and not _is_numbers(item)
        else None
        for item in (model.values() if is_dict else model)
    ]
    is_flat = not any(parts)

    def read(tree: Tree) -> list[Tree] | None:
        if type(tree) is not kind or len(tree) != size:
            return None
        if is_dict:
            if list(tree) != keys or (spelled and repr(list(tree)) != spelled):
                return None
            tree = tree.values()
        if is_flat:
            return list(tree)
        found: list[Tree] = []
        for part, item in zip(parts, tree):  # noqa: B905, as the sizes are equal
            if (inner := part(item) if part else [item]) is None:
                return None
            found += inner
        return found

    return read


def _is_numbers(tree: Tree) -> bool:
    """A list of plain numbers is one array, as it is to an op."""
    if not isinstance(tree, list) or not tree:
        return False
    return all(type(item) in (int, float, bool) or _is_numbers(item) for item in tree)
