from specray.protocol.jobs import Job
from specray.serve.routing import PrefixAffinity


def job(*parts, salt=""):
    return Job("", [token for token, count in parts for _ in range(count)], 1, cache_salt=salt)


def test_a_prefix_stays_with_its_replica_until_that_is_busy():
    affinity, shared = PrefixAffinity(), (1, 100)
    assert affinity.rank(job(shared), "a-0", {"x": 0, "y": 1}) == ["x", "y"]
    assert affinity.rank(job(shared, (2, 50)), "b-0", {"x": 4, "y": 0}) == ["x", "y"]
    assert affinity.rank(job(shared, salt="other"), "c-0", {"x": 4, "y": 0}) == ["y", "x"]
    assert affinity.rank(job(shared), "d-0", {"x": 5, "y": 0}) == ["y", "x"]


def test_the_longest_prefix_wins_over_a_common_system_prompt():
    affinity, system = PrefixAffinity(), (1, 200)
    affinity.rank(job(system, (2, 400)), "a-0", {"x": 0, "y": 9})
    affinity.rank(job(system, (3, 400)), "b-0", {"x": 9, "y": 0})
    assert affinity.rank(job(system, (2, 450)), "c-0", {"x": 1, "y": 0})[0] == "x"
    assert affinity.rank(job(system, (3, 450)), "d-0", {"x": 0, "y": 1})[0] == "y"


def test_a_replica_that_lost_a_request_comes_last_for_everyone():
    affinity, loads = PrefixAffinity(), {"x": 0, "y": 3}
    assert affinity.rank(job((1, 100)), "a-0", loads)[0] == "x"
    assert affinity.rank(job((1, 100)), "a-0", loads)[0] == "x"  # Serve only asks again
    assert affinity.rank(job((1, 100)), "a-1", loads)[0] == "y"
    assert affinity.rank(job((2, 100)), "b-0", loads)[0] == "y"
