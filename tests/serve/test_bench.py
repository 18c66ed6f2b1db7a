from tests.support.commands import run_bench


def test_both_protocols_count_the_same_tokens_and_steps(server, tmp_path):
    drafted = '{"ignore_eos": true, "speculation": {"num_tokens": 3, "proposers": ["draft"]}}'
    arms = [
        f'plain={server.url}/v1 {{"ignore_eos": true, "speculation": {{"enabled": false}}}}',
        f"http={server.url} {drafted}",
        f"grpc=grpc://{server.grpc_address} {drafted}",
    ]
    flags = [f"--arm={arm}" for arm in arms] + ["--concurrency=1,3", "--repeats=2"]
    content = run_bench(tmp_path, "a prompt that is longer than one block of the cache", *flags)
    assert {each["tokens"] for run in content["runs"] for each in run["readings"]} == {64}
    assert [len(run["readings"]) for run in content["runs"]] == [1, 1, 1, 3, 3, 3] * 2
    plain, http, grpc = (
        {name: spread["median"] for name, spread in row["figures"].items()}
        for row in content["rows"][:3]
    )
    assert (plain["tokens_per_step"], plain["target_passes"]) == (1, 64)
    assert http["tokens_per_step"] == grpc["tokens_per_step"] > 1.2
    assert http["target_passes"] == grpc["target_passes"] == round(1 + 63 / grpc["tokens_per_step"])
    assert http["cached_share"] == grpc["cached_share"] == 0 < grpc["draft_share"]
