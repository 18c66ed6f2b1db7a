import json
import zlib

import pytest
from typer.testing import CliRunner

from specray import SamplingParams, SpeculationParams
from specray.advise.estimate import CONCURRENCIES, Advice, Estimate, advise, estimate
from specray.advise.report import format_config, make_config, make_table
from specray.advise.study import Findings
from specray.advise.trial import TRIAL_LEN, Trial
from specray.cli import app
from specray.config import ServeConfig
from tests.support.costs import roofline
from tests.support.scripted import scripted_llm
from tests.support.tiny import save_model


def test_one_trial_tells_what_any_shorter_draft_would_commit(tiny):
    def draft(context):
        return {1 if zlib.crc32(str(len(context)).encode()) % 4 else 2: 0.0}

    llm, trial = scripted_llm(tiny, lambda context: {1: 0.0}, draft), Trial()
    prompts = [([0], SamplingParams(max_tokens=500))]
    trial.add(llm._run(prompts, SpeculationParams(num_tokens=TRIAL_LEN), {}))
    for k in (1, 2, 4, 7):
        (real,) = llm.generate([[0]], prompts[0][1], SpeculationParams(num_tokens=k))
        expected = 499 / (real.speculation.target_steps - 1)
        assert estimate(trial, "draft", roofline(), k, 1).tokens_per_step == pytest.approx(
            expected, rel=0.04
        )


def test_the_advice_is_what_arithmetic_gives():
    advice = advise("t", "draft", Trial([4] * 10, 0, [0]), roofline(ridge=16, draft_share=0.1))
    assert advice.best == pytest.approx((3, 4, 0.3, 1))
    assert advice.by_concurrency[8].speed_up == pytest.approx(2 / 1.1)
    assert advice.pays_up_to == 8


def test_lookup_pays_only_for_the_steps_in_which_it_guesses():
    result = estimate(Trial([8], 3, [0]), "lookup", roofline(ridge=4), 7, 1)
    assert result == pytest.approx((7, 11 / 4, 0, 0.75 + 0.25 * 2))


def made_up(speed_ups, speculative_model="small"):
    estimates = [Estimate(1, each, 0, 1) for each in speed_ups]
    advice = Advice(
        "t", "draft", 1, estimates[:1], dict(zip(CONCURRENCIES, estimates, strict=False))
    )
    return Findings("large", speculative_model, "match", 0.1, [advice], [], {})


@pytest.mark.parametrize(
    ("speed_ups", "verdict", "pays_up_to"),
    [
        ([2, 1.5, 1.1, 0.9, 0.8], "1-4", 4),
        ([2, 1.5, 0.9, 1.01, 1.2], "1-2, 16", 2),
        ([0.9, 1.3, 1.2, 1, 1], "2-4", 0),
        ([1.047, 1.044], "1", 1),  # the table shows 1.05 and 1.04
        ([1.02, 0.9], "never", 0),
    ],
)
def test_the_verdict_names_only_the_loads_that_pay(speed_ups, verdict, pays_up_to):
    findings = made_up(speed_ups)
    assert list(make_table(findings).columns[-1].cells) == [verdict]
    assert findings.advice[0].pays_up_to == pays_up_to
    assert ("speculative_model" in make_config(findings)) == (verdict != "never")


def test_a_drafter_that_the_server_does_not_name_gets_no_made_up_name():
    findings = made_up([2], speculative_model=None)
    assert "speculative_model" not in make_config(findings)
    assert "# Add the server's speculative_model" in format_config(findings)


def run(folder, *flags):
    rows = ["Task;Prompt", "my code;abcabc", "qa;why", f"qa;{'x' * 600}"]
    (folder / "prompts.csv").write_text("\n".join(rows))
    arguments = ["advise", folder / "prompts.csv", "--output", folder / "out", "--max-tokens", 30]
    result = CliRunner().invoke(app, list(map(str, [*arguments, *flags])), catch_exceptions=False)
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")
    return result.stdout, json.loads((folder / "out.json").read_text())


def test_a_pair_gets_a_table_a_config_json_and_a_chart(tiny, tmp_path):
    printed, report = run(tmp_path, "--model", tiny, "--speculative-model", tiny)
    assert "Vocabularies: match" in printed
    assert "…" not in printed
    assert "Skipped line 4: the prompt has" in printed
    assert set(ServeConfig(**report["config"]).profiles) == {"my-code", "qa"}
    twins = [each for each in report["advice"] if each["proposer"] == "draft"]
    assert [each["by_length"][0]["tokens_per_step"] > 1.8 for each in twins] == [True, True]


def test_with_another_vocabulary_it_says_so_and_tries_lookup(tiny, tmp_path):
    other = save_model(tmp_path / "other", swap="xy")
    printed, report = run(tmp_path, "--model", tiny, "--speculative-model", other)
    assert "Vocabularies: differ" in printed
    assert report["config"]["proposers"] == ["lookup"]
