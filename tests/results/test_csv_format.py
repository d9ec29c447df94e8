"""Escaping and renumbering in the CSV files."""

import csv

import pytest

import nextword_bench as nb
from nextword_bench.results.csv_format import SAMPLES_HEADER, renumber_groups
from synthetic_runs import make_measurements, write_run


@pytest.mark.parametrize("name", ["=1+1", "@home", "'=x", "null", 'a,"b"', " =1", "a\r=1", "\uff1d1", "-1+1"])
def test_formula_is_escaped_and_round_trips(tmp_path, name):
    write_run(tmp_path, {"cached": make_measurements([100] * 6)}, model=name)
    with (tmp_path / "results.csv").open(newline="") as file:
        cells = [cell.strip() for row in csv.reader(file) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=@+-\uff1d"))]
    assert set(nb.read(tmp_path).model) == {name}


def test_renumber_groups_preserves_multiline_case_id():
    rows = b'1,"a ""b""\n1,c",0,,x,1\n2,d,0,,x,1\n'
    assert renumber_groups(SAMPLES_HEADER + rows, 5) == (b'6,"a ""b""\n1,c",0,,x,1\n7,d,0,,x,1\n', 7)
