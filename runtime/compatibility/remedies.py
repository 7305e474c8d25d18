"""Applying the table of faults to a model that is about to be written."""

from ..graph import Graph
from ..layer import Layer
from .releases import OLDEST_RELEASE
from .rule import Context, Mask, Needs, Rewrite, Shapes
from .rules import RULES, broken_rules


def mend(graph: Graph, shapes: Shapes | None = None, release: int | None = None) -> Graph:
    """A copy with the same results, clear of each fault that a rewrite or a mask can avoid.

    `shapes` holds what is known of the blobs beyond what the graph itself tells.
    """
    # Splits need their masks too.
    graph = graph.with_splits()
    for rule in RULES:
        if not isinstance(rule.remedy, Mask | Rewrite):
            continue
        context = Context(graph, shapes, release)
        for layer in [layer for layer in graph if rule.applies(layer, context)]:
            if isinstance(rule.remedy, Mask):
                layer.feature_mask |= rule.remedy.bits
                continue
            *before, last = layers = rule.remedy.layers(layer, context)
            for new in layers if layer.feature_mask else ():
                new.feature_mask = layer.feature_mask
            for new in before:
                graph.insert_before(layer, new)
            graph.replace(layer, last)
    return graph


def layer_release(layer: Layer, context: Context) -> int:
    """The oldest release that has all that the layer uses."""
    needs = (rule.remedy for rule in broken_rules(layer, context, Needs))
    return max((x.release for x in needs if isinstance(x, Needs)), default=OLDEST_RELEASE)


def oldest_release(graph: Graph, shapes: Shapes | None = None) -> int:
    """The oldest release of ncnn that runs the mended graph, as all later ones do."""
    context = Context(graph, shapes)
    unmended = (
        x.fixed_in for x in RULES if x.fixed_in and any(x.applies(y, context) for y in graph)
    )
    return max((OLDEST_RELEASE, *unmended, *(layer_release(layer, context) for layer in graph)))


def check_release(graph: Graph, release: int | None, shapes: Shapes | None = None) -> None:
    """Refuse a model that the release which was asked for cannot run."""
    context = Context(graph, shapes)
    layer = max(graph, key=lambda layer: layer_release(layer, context))
    if release and (needed := layer_release(layer, context)) > release:
        rule = next(x for x in broken_rules(layer, context, Needs) if x.remedy == Needs(needed))
        raise layer.error(f"ncnn {release} cannot run {rule.construct}: it needs --ncnn {needed}")
