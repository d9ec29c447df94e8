from nextword_bench.decoders.loop_decoder import (
    LoopDecoder,
    get_decoder_note,
    get_speculation_stats,
    wrap_decoder_model,
)
from nextword_bench.generation.request import ignore_step
from nextword_bench.generation.speculative import SpeculationStats
from nextword_bench.generation.token_loop import decode
from stubs import StubMarkovModel, make_stub_request

MODEL = StubMarkovModel([[1.0, 0.0], [1.0, 0.0]])


def test_attributes_of_other_decoders_are_ignored():
    def decoder(request, on_step):
        return request.tokens

    decoder.get_note, decoder.has_own_runtime = lambda: "note", True
    assert get_decoder_note(decoder) == ""
    assert get_speculation_stats(decoder) == SpeculationStats(0, 0)
    assert wrap_decoder_model(decoder, lambda model: model) is None


def test_note_and_stats_are_read_from_loop_decoder():
    decoder = LoopDecoder(MODEL, decode, get_note=lambda: "note", speculation_stats=SpeculationStats(5, 3))
    stats = get_speculation_stats(decoder)
    decoder.speculation_stats.proposed_count += 1
    assert (get_decoder_note(decoder), stats) == ("note", SpeculationStats(5, 3))


def test_model_is_wrapped_only_with_own_runtime():
    def invert_logits(model):
        return StubMarkovModel(-model.logits)

    assert wrap_decoder_model(LoopDecoder(MODEL, decode), invert_logits) is None
    decoder, request = LoopDecoder(MODEL, decode, has_own_runtime=True), make_stub_request(MODEL, [[0]], 2)
    assert wrap_decoder_model(decoder, invert_logits)(request, ignore_step).tolist() == [[0, 1, 1]]
    assert decoder(request, ignore_step).tolist() == [[0, 0, 0]]
