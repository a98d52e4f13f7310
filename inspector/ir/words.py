"""What a runtime's users call the parts of a run. The columns of the frames have one name for all runtimes."""

from dataclasses import dataclass

from inspector.ir.graph import ATEN, ONNX, TFLITE, Graph


@dataclass(frozen=True)
class Words:
    instruction: str  # one of the things that a run does in turn
    before_number: str  # of one of those, in a sentence
    heading: str  # of a column of such numbers
    delegate: str  # many nodes that run with no value seen between them

    def numbered(self, instruction: object) -> str:
        return f"{self.before_number}{instruction}"


EXECUTORCH_WORDS = Words("instruction", "instruction ", "instr", "delegate")
# The numbers count what ran or was tapped. "Node 3" would be taken for a place in the file.
ONNX_WORDS = Words("node", "#", "#", "subgraph")
LITERT_WORDS = Words("operator", "tap ", "tap", "subgraph")

_BY_OPERATORS = {ATEN: EXECUTORCH_WORDS, ONNX: ONNX_WORDS, TFLITE: LITERT_WORDS}
DELEGATE_KINDS = tuple(words.delegate for words in _BY_OPERATORS.values())  # in an error table's column `kind`


def words_of(graph: Graph | None) -> Words:
    return _BY_OPERATORS.get(graph.operators, EXECUTORCH_WORDS) if graph else EXECUTORCH_WORDS
