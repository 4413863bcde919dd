"""The keywords that an op's function takes beside the op's own arguments."""

from collections.abc import Collection

_ELEMENTWISE = ("ElementwiseInferMeta", "LerpInferMeta", "CastInferMeta")


def keywords(
    arguments: Collection[str], outputs: Collection[str], rule: str, forward_rule: str | None
) -> list[str]:
    """`forward_rule` is the shape rule of a backward op's forward op."""
    takes = {
        "wanted": forward_rule is not None and len(outputs) > 1,
        "out": True,
        "order": rule in _ELEMENTWISE or forward_rule in _ELEMENTWISE,
    }
    return [name for name, is_taken in takes.items() if is_taken and name not in arguments]
