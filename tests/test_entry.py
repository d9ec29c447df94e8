"""Tests of the interface through which a guard measures another commit's code."""

import ast
import hashlib
from pathlib import Path

import pytest
import torch

from nextword_bench import UsageError, entry
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.generation.request import ignore_step
from nextword_bench.measurement.checkout import CheckoutScope
from nextword_bench.measurement.counters import ForwardCounts
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.measurement.prepared_call import PreparedCall
from nextword_bench.workers.source_checkout import SourceCheckout
from stubs import StubMarkovModel

# If a public signature of entry.py changes, increment INTERFACE_VERSION and add its digest here.
DIGEST_BY_VERSION = {1: "4acad0a3be22", 2: "2197131cacc7"}


def list_public_signatures(node):
    """Yield the source of the public declarations under `node`, without function bodies or docstrings."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.ClassDef(name=name):
                yield name
            case ast.FunctionDef(name=name) if not name.startswith("_"):
                yield f"{name}({ast.unparse(child.args)}) -> {ast.unparse(child.returns)}"
                continue
            case ast.AnnAssign(target=target, annotation=annotation):
                yield f"{ast.unparse(target)}: {ast.unparse(annotation)}"
            case ast.TypeAlias():
                yield ast.unparse(child)
        yield from list_public_signatures(child)


def test_signatures_match_interface_version():
    signatures = sorted(list_public_signatures(ast.parse(Path(entry.__file__).read_bytes())))
    digest = hashlib.sha256("\n".join(signatures).encode()).hexdigest()[:12]
    assert digest == DIGEST_BY_VERSION[entry.INTERFACE_VERSION]


@pytest.mark.parametrize("version", [0, entry.INTERFACE_VERSION + 1])
def test_other_interface_version_is_rejected(tmp_path, monkeypatch, version):
    scope = CheckoutScope(SourceCheckout(tmp_path, tmp_path), "gpt2")
    assert scope.import_entry() is entry
    if version:
        monkeypatch.setattr(entry, "INTERFACE_VERSION", version)
    else:
        monkeypatch.delattr(entry, "INTERFACE_VERSION")
    with pytest.raises(UsageError, match=f"has interface version {version}, but"):
        scope.import_entry()


@pytest.fixture
def model():
    return entry.MeasuredModel(StubMarkovModel(torch.eye(3)))


def test_forward_callback_sees_every_pass(model):
    counts = ForwardCounts()
    request = model.make_request([[1, 2]], 4, "greedy", stop_at_eos=False)
    model.make_decoder("cached", counts.record_forward).decode(request.handle, ignore_step)
    assert counts == ForwardCounts(forward_calls=4, tokens_fed=5)


def test_decoder_cannot_modify_the_expected_prompt(model):
    def overwrite_prompt(request, on_step):
        return torch.cat([request.tokens.zero_(), request.tokens[:, :1]], dim=1)

    (case,) = expand_suite(read_suite(None, {"new_tokens": 1}), ["cpu"], 1)
    call = PreparedCall(case, model, overwrite_prompt, GenerateInput([[1, 2]], 0))
    assert "does not start with the prompt" in call.parse_output(call(ignore_step)).error
