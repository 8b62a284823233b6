import time
from types import SimpleNamespace

import numpy as np
import pytest
import regex

from neuroprofile import DroppedLetters, LetterCase, NeutralPhrases, Punctuation, SwappedLetters, Typos
from neuroprofile.changes.families import Batch
from neuroprofile.text.transformations import DEFAULT_FAMILIES, NEUTRAL_PHRASES

SENTENCE = "Seven quiet farmers, walking home, found their garden under water again."
FAMILY_EMOJI = "👨\u200d👩\u200d👧"
HARD = f"Lovely{FAMILY_EMOJI}cafe\u0301s cost 1,234.50 or 1 000 \u2139\ufe0f #\ufe0f\u20e3 🇫🇷, codeB12 today 👍🏽"
every_family = pytest.mark.parametrize("family", DEFAULT_FAMILIES.values(), ids=DEFAULT_FAMILIES)


def applied(family, texts, strength, rows=None):
    rows = np.arange(len(texts)) if rows is None else np.array(rows)
    batch = Batch(np.array(texts, object), rows, np.zeros(len(texts), int), 0.0)
    result = family.apply(batch, SimpleNamespace(strength=strength))
    assert (result.dtype, result.shape) == (object, (len(texts),))
    return result.tolist()


def outcomes(family, text):
    return set(applied(family, [text] * 150, 1))


def test_each_edit_of_a_word_is_one_of_those_worked_by_hand():
    assert outcomes(Typos(), "sPaß") == {"sOaß", "sLaß", "sPqß", "sPwß", "sPsß", "sPzß"}
    assert outcomes(SwappedLetters(), "книга") == {"кинга", "кнгиа", "книаг"}
    assert outcomes(SwappedLetters(), "good") == {"godo"}
    assert outcomes(DroppedLetters(), "cafe\u0301") == {"cfe\u0301", "cae\u0301", "caf"}
    assert outcomes(LetterCase(), "Мир") == {"МИР", "мир"}
    assert outcomes(Punctuation(), "why?") == {"why??", "why ?"}
    assert outcomes(Punctuation(), "fine .") == {"fine ..", "fine.", "fine"}
    assert outcomes(Punctuation(), "很好。") == {"很好。。", "很好 。", "很好 "}
    assert outcomes(NeutralPhrases(limit=1, phrases=["So."]), "fine") == {"So. fine", "fine So."}


@pytest.mark.parametrize("family", [Typos(), SwappedLetters(), DroppedLetters()])
def test_short_words_codes_and_ideographs_are_not_misspelt(family):
    text = "not bad, don't 100mbps model3 这部电影不好看 재미없어요"
    assert outcomes(family, text) == {text}


@every_family
def test_the_mildest_strength_edits_and_no_strength_fills_an_empty_text(family):
    strengths = family.grid(()).strength
    assert len(strengths) == 5
    for text in (SENTENCE, "fine", "zzzz это fine"):
        assert text not in applied(family, [text] * 30, strengths.min())
    assert applied(family, ["", " \n"], strengths.max()) == ["", " \n"]
    assert applied(family, [SENTENCE], 0) == [SENTENCE]
    assert applied(family, [], 1) == []


@every_family
def test_a_result_depends_on_the_row_and_the_seed_but_not_on_the_batch(family):
    strength = family.grid(()).strength.max()
    together = applied(family, [HARD, SENTENCE, SENTENCE], strength, rows=[3, 7, 8])
    assert applied(family, [SENTENCE], strength, rows=[7]) == [together[1]]
    assert together[1] != together[2]
    assert applied(type(family)(seed=1), [SENTENCE], strength, rows=[7]) != [together[1]]


@pytest.mark.parametrize("family", [Typos(), SwappedLetters(), DroppedLetters(), LetterCase()])
def test_a_strength_is_the_share_of_edited_words_and_keeps_the_milder_edits(family):
    original = ["garden"] * 50
    milder = set()
    for strength, expected in [(0.001, 1), (0.14, 7), (0.5, 25), (1, 50)]:
        edited = applied(family, [" ".join(original)], strength)[0].split()
        edits = {(place, word) for place, word in enumerate(edited) if word != "garden"}
        assert len(edits) == expected
        assert milder <= edits
        milder = edits


def test_stronger_punctuation_keeps_the_milder_edits_and_all_words():
    milder = set()
    for strength in Punctuation().grid(()).strength:
        [edited] = applied(Punctuation(), [SENTENCE], strength)
        assert regex.findall(r"\w+", edited) == regex.findall(r"\w+", SENTENCE)
        edits = set(enumerate(regex.split(r"\w+", edited))) - set(enumerate(regex.split(r"\w+", SENTENCE)))
        assert milder < edits
        milder = edits


def test_each_further_phrase_goes_around_the_milder_text():
    milder = SENTENCE
    for strength in range(1, 6):
        [edited] = applied(NeutralPhrases(), [SENTENCE], strength)
        assert edited.replace(milder, "").strip() in NEUTRAL_PHRASES
        milder = edited


@every_family
def test_emoji_accents_and_numbers_stay_whole(family):
    for edited in outcomes(family, HARD):
        for part in (
            FAMILY_EMOJI,
            "1,234.50",
            "1 000",
            "\u2139\ufe0f",
            "#\ufe0f\u20e3",
            "🇫🇷",
            "codeB12",
            "👍🏽",
        ):
            assert part in edited
        assert not regex.search("(?<![eE])\u0301", edited)


@every_family
@pytest.mark.parametrize("unit", [SENTENCE, "ab", " ", "e\u0301"])
def test_time_is_linear_in_the_length(family, unit):
    start = time.process_time()
    applied(family, [unit * (100_000 // len(unit)) + "1"], 1)
    assert time.process_time() - start < 2


def test_the_repr_names_the_family_and_its_options():
    families = [*DEFAULT_FAMILIES.values(), Typos(seed=1), Typos(limit=0.2), Typos(steps=2)]
    families += [NeutralPhrases(limit=1), NeutralPhrases(limit=1, phrases=["So."])]
    assert len(set(map(repr, families))) == len(families)
    assert repr(Typos(seed=1)) == "Typos(seed=1, limit=None, steps=5)"
    assert [name for name, family in DEFAULT_FAMILIES.items() if family.assumes_english] == [
        "typos",
        "phrases",
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (Typos, {"limit": 2}),
        (Typos, {"steps": 0}),
        (LetterCase, {"seed": -1}),
        (NeutralPhrases, {"limit": 0.5}),
        (NeutralPhrases, {"limit": 99}),
        (NeutralPhrases, {"phrases": "one text"}),
    ],
)
def test_a_bad_option_is_refused_by_name(family, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        family(**options)
