import pytest

from specray import SamplingParams, SpeculationParams
from tests.support.scripted import says, scripted_llm

LINES = [
    f"    total_{name} = count({name}) + 1\n" for name in ("apples", "bricks", "chairs", "drums")
]
FILE = "".join(LINES)


def answer(folder, text, prediction=FILE, **speculation):
    llm = scripted_llm(folder, says(text.encode()), proposers="none", num_speculative_tokens=8)
    sampling, speculation = SamplingParams(max_tokens=len(text)), SpeculationParams(**speculation)
    (result,) = llm.generate([[0]], sampling, speculation, prediction=prediction)
    assert result.text == text
    return result


def test_a_right_prediction_is_accepted_whole(tiny):
    result = answer(tiny, FILE)
    assert result.usage.rejected_prediction_tokens == 0
    assert result.speculation.target_steps == 1 + -(-(len(FILE) - 1) // 9)


@pytest.mark.parametrize(
    ("text", "num_new"),
    [
        (FILE.replace("count(bricks)", "WEIGH(bricks)"), 5),
        (FILE.replace(LINES[1], "#XYZ\n" + LINES[1]), 5),
        (FILE.replace(LINES[1], ""), 0),
        ("```PY\n" + FILE, 6),
        ("".join(LINES[2:] + LINES[:2]), 0),
    ],
    ids=["replaced", "inserted", "deleted", "preface", "moved"],
)
def test_it_realigns_after_an_edit(tiny, text, num_new):
    result = answer(tiny, text)
    assert result.usage.accepted_prediction_tokens == result.speculation.accepted_tokens
    assert result.speculation.target_steps <= len(text) / 9 + num_new + 6


def test_among_equal_places_it_takes_the_next_one(tiny):
    prediction = "first line; x=A; second line; x=B; third line; x=C; end"
    result = answer(tiny, prediction.replace("second line; ", "second line!"), prediction)
    assert result.usage.rejected_prediction_tokens <= 8


def test_a_wrong_prediction_changes_nothing_and_is_counted(tiny):
    usage = answer(tiny, "abcabcabc", "aXbXcX").usage
    assert usage.accepted_prediction_tokens == 0 < usage.rejected_prediction_tokens


def test_it_is_not_used_with_speculation_off(tiny):
    assert answer(tiny, FILE, enabled=False).speculation.drafted_tokens == 0
