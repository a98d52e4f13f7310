import pytest
import quantized
from documents import kinds_of_output, notebooks

import inspector


@pytest.mark.parametrize("kept", [["wide"], ["wide", "spiky"], ["head"]])
def test_a_prediction_holds_when_the_model_is_exported_again(kept, tmp_path):
    quantized.troubled(tmp_path / "int8")
    predicted = inspector.load(tmp_path / "int8").quantization(keep_float=kept)["output_error"][0]
    quantized.troubled(tmp_path / "kept", keep_float=kept)
    dump = inspector.load(tmp_path / "kept")
    actual = sum(dump.output_errors(run, reference="float")["rel_l2"][0] for run in (0, 1)) / 2
    assert predicted == pytest.approx(actual, rel=0.1)


@pytest.mark.parametrize("name", notebooks(with_executorch=True))
def test_notebook_runs_and_draws(name):
    assert {"text/html", "image/png"} <= kinds_of_output(name)
