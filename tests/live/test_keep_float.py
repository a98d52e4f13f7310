import pytest
import quantized

import inspector


@pytest.mark.parametrize("kept", [["wide"], ["wide", "spiky"], ["head"]])
def test_a_prediction_holds_when_the_model_is_exported_again(kept, tmp_path):
    quantized.troubled(tmp_path / "int8")
    predicted = inspector.load(tmp_path / "int8").quantization(keep_float=kept)["output_error"][0]
    quantized.troubled(tmp_path / "kept", keep_float=kept)
    dump = inspector.load(tmp_path / "kept")
    actual = sum(dump.output_errors(run, reference="float")["rel_l2"][0] for run in (0, 1)) / 2
    assert predicted == pytest.approx(actual, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [{}, {"calibration_scale": 0.2}, {"xnnpack": False}],
    ids=["xnnpack", "badly calibrated", "cpu"],
)
def test_each_change_does_what_it_predicts_when_its_code_is_pasted(options, tmp_path):
    quantized.troubled(tmp_path / "before", **options)
    changes = inspector.load(tmp_path / "before").suggest_quantization().drop_duplicates("change")
    assert ("recalibrate" in set(changes["change"])) == ("calibration_scale" in options)
    for row in changes.itertuples():
        if "XNNPACK has no 16-bit" not in row.code:
            again = options | ({"calibration_scale": 1} if row.change == "recalibrate" else {})
            quantized.troubled(tmp_path / row.change, advice=row.code, **again)
            dump = inspector.load(tmp_path / row.change)
            actual = sum(dump.output_errors(run, reference="float")["rel_l2"][0] for run in (0, 1)) / 2
            assert actual == pytest.approx(row.output_error, rel=0.2, abs=1e-4), row.change
