import pytest

from nextword_bench.suggestion.subword_index import is_compatible_prefix, make_search_key, parse_word_prefix


@pytest.mark.parametrize(
    ("word", "typed_text"), [("é", "e"), ("É", "é"), ("語", "語"), ("𐐀", "𐐨"), ("a’s", "a'")]
)
def test_partial_character_matches_only_compatible_text(word, typed_text):
    for byte_count in range(1, len(word.encode())):
        prefix = parse_word_prefix(word.encode()[:byte_count])
        assert is_compatible_prefix(prefix, make_search_key(typed_text))
        assert is_compatible_prefix(prefix, "")
        assert not is_compatible_prefix(prefix, "ж")


def test_partial_emoji_starts_no_word():
    assert not is_compatible_prefix(parse_word_prefix("🙂".encode()[:3]), "")
