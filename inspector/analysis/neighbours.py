"""What each logged output is made from."""

from inspector.analysis.evidence import Evidence, Key
from inspector.formats.graph import outside_inputs


def sources(evidence: Evidence) -> dict[Key, list[Key | str]]:
    """The nearest logged tensors upstream, and by name the inputs and then the weights read on the way."""
    graph = evidence.graph
    last = {name: (name, iteration) for name, iteration in evidence.logged}
    names = {placeholder.name: placeholder.key or placeholder.name for placeholder in graph.placeholders}
    outside = {
        name: sorted(outside_inputs(graph.upstream([name], stop=last)), key=graph.weights.__contains__) for name in last
    }
    return {
        (name, iteration): [
            (read, iteration) if (read, iteration) in evidence.logged else last.get(read) or names.get(read, read)
            for read in outside[name]
        ]
        for name, iteration in evidence.logged
    }
