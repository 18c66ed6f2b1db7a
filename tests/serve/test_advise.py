from specray import SamplingParams
from specray.advise.study import study
from specray.prompts import Sample
from tests.advise.test_advice import run


def test_a_running_server_can_be_asked(server, tmp_path):
    _, report = run(tmp_path, "--address", server.grpc_address)
    assert (report["model"], report["vocabulary"]) == ("tiny", "match")
    best = {each["proposer"]: each["by_length"][-1] for each in report["advice"]}
    assert best["draft"]["tokens_per_step"] > best["lookup"]["tokens_per_step"]
    assert best["draft"]["draft_cost"] > best["lookup"]["draft_cost"] == 0


def test_the_server_names_its_drafter_and_takes_a_tools_result(client, tiny_draft):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
    ]
    findings = study(client, [Sample(1, "t", messages)], SamplingParams(max_tokens=4), lambda: None)
    assert (findings.speculative_model, findings.skipped) == (str(tiny_draft), [])
