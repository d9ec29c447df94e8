"""Tests of the readable names of cases and decoders."""

from nextword_bench.report.labels import label_cases, shorten_decoder_names
from synthetic_runs import make_run


def index_cases(**flags):
    return {record.id: record.case for record in make_run(**flags).cases}


def list_labels(case_ids, cases):
    return [label.text for label in label_cases(case_ids, cases).values()]


def test_directory_is_omitted_unless_names_would_collide():
    names = shorten_decoder_names(["hf", "a/m.py:f", "b/m.py:f", "a/m.py:g", "C:\\a\\n.py:f", "package.m:f"])
    assert list(names.values()) == ["hf", "a/m.py:f", "b/m.py:f", "m.py:g", "n.py:f", "package.m:f"]


def test_label_has_settings_that_vary_within_task():
    cases = index_cases(model="org/model", decoder="src/m.py:f", batch=[1, 4])
    cases |= index_cases(task="suggest", model="lstm")
    assert list_labels(cases, cases) == [
        "m.py:f on org/model (batch 1)",
        "m.py:f on org/model (batch 4)",
        "cached on lstm (suggest)",
    ]


def test_cases_that_differ_in_unlisted_setting_get_distinct_labels():
    cases = index_cases(decoder="m.py:f") | index_cases(decoder="m.py:f", min_agreement=0.9)
    assert len(set(list_labels(cases, cases))) == 2


def test_case_without_stored_settings_is_labeled_from_its_id():
    case_ids = index_cases(decoder=["hf", "cached"], batch=[1, 4])
    assert set(list_labels(case_ids, {})) == {
        f"{decoder} (batch {batch})" for decoder in ("hf", "cached") for batch in (1, 4)
    }
    case_id = "generate/gpt2/hf/t1-b2-p32-n6-s0"
    assert label_cases([case_id], {})[case_id].text == (
        "generate/gpt2/hf (1 thread, batch 2, 32 prompt tokens, 6 new tokens, seed 0)"
    )


def test_label_omits_system_message():
    cases = {
        case.id: case
        for system in ("private one", "private two")
        for case in (
            case.model_copy(update={"system": system}) for case in index_cases(decoder="hf").values()
        )
    }
    labels = list_labels(cases, cases)
    assert len(set(labels)) == 2
    assert "private" not in "".join(labels)
