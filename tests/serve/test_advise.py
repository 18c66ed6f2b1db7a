from tests.advise.test_advice import run


def test_a_running_server_can_be_asked(server, tmp_path):
    _, report = run(tmp_path, "--address", server.grpc_address)
    assert (report["model"], report["vocabulary"]) == ("tiny", "match")
    best = {each["proposer"]: each["by_length"][-1] for each in report["advice"]}
    assert best["draft"]["tokens_per_step"] > best["lookup"]["tokens_per_step"]
    assert best["draft"]["draft_cost"] > best["lookup"]["draft_cost"] == 0
