import pytest

from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.serve.actors import gpu_index
from specray.serve.app import resolve_for_serving
from specray.serve.node_labels import Node
from specray.serve.placement import Placement


def plan(num_gpus, **settings):
    cluster = {"GPU": num_gpus, "CPU": 16}
    has_drafters = "model" not in settings and settings.get("proposers") != "lookup"
    placement = Placement.plan(ServeConfig(**settings), num_gpus > 0, has_drafters, cluster)
    placement.check(cluster, [Node({}, cluster)])
    return placement


def test_a_drafter_gets_its_own_gpu_if_there_is_one():
    assert not plan(5, tensor_parallel_size=4).drafters_share
    assert plan(4, tensor_parallel_size=4).drafters_share
    assert plan(5, tensor_parallel_size=4, draft_gpu="shared").drafters_share


@pytest.mark.parametrize("num_drafters", [1, 2, 3, 7])
def test_those_who_share_a_gpu_fit_its_bundle(monkeypatch, num_drafters):
    monkeypatch.setattr(Placement, "_in_bundle", lambda self, rank: 1 + rank)
    placement = plan(2, tensor_parallel_size=2, num_draft_workers=num_drafters)
    actors = [
        *map(placement.rank_options, range(2)),
        *map(placement.drafter_options, range(num_drafters)),
    ]
    for index in (1, 2):
        inside = [actor for actor in actors if actor["scheduling_strategy"] == index]
        assert 0.9 < sum(actor["num_gpus"] for actor in inside) <= 1
        assert sum(actor["num_cpus"] for actor in inside) == pytest.approx(
            placement.bundles()[index]["CPU"]
        )


def test_drafting_ahead_is_off_where_drafter_and_target_share_compute():
    assert plan(2).drafts_ahead(on_own_nodes=False)
    assert not plan(1).drafts_ahead(on_own_nodes=False)
    assert not plan(0).drafts_ahead(on_own_nodes=False)
    assert plan(0).drafts_ahead(on_own_nodes=True)
    assert plan(0, cpus_per_worker=1).drafts_ahead(on_own_nodes=False)
    assert not plan(2, draft_ahead=False).drafts_ahead(on_own_nodes=True)


def test_one_short_says_what_is_missing():
    with pytest.raises(ConfigError, match="need 5 GPUs, but Ray has 4: 1 missing"):
        plan(4, tensor_parallel_size=4, draft_gpu="own")
    with pytest.raises(ConfigError, match="CPUs, but Ray has 16"):
        plan(0, cpus_per_worker=9)


def test_an_actor_finds_its_gpu_among_the_visible_ones():
    assert gpu_index([3], None) == 3
    assert gpu_index(["6"], "4,6,7") == 1
    assert gpu_index(["GPU-b"], "GPU-a,GPU-b") == 1


def test_a_profile_may_name_only_proposers_that_run(tiny):
    config = ServeConfig(model=tiny, profiles={"fast": {"proposers": "head"}})
    with pytest.raises(ConfigError, match="the profile fast needs head"):
        resolve_for_serving(config, has_gpu=False)
