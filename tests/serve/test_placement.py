import pytest

from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.serve.actors import gpu_index
from specray.serve.app import resolve_for_serving
from specray.serve.node_labels import Node
from specray.serve.placement import Placement

NODES = {
    "h100": Node({"gpu": "H100", "zone": "a"}, {"CPU": 8, "GPU": 2}),
    "l4": Node({"gpu": "L4", "zone": "a"}, {"CPU": 8, "GPU": 4}),
    "reserved": Node({"specray/role": "draft"}, {"CPU": 8, "GPU": 1}),
}


def plan(num_gpus, **settings):
    cluster = {"GPU": num_gpus, "CPU": 16}
    has_drafters = "model" not in settings and settings.get("proposers") != "lookup"
    placement = Placement.plan(ServeConfig(**settings), num_gpus > 0, has_drafters, cluster)
    placement.check(cluster, [Node({}, cluster)])
    return placement


def separate(nodes, num_replicas=1, **settings):
    """The names of the nodes that a rank may take, and of those that a drafter may."""
    config = ServeConfig(**{"tensor_parallel_size": 2, "draft_gpu": "own"} | settings)
    placement = Placement.plan(config, True, True, {})
    placement = placement.separated([NODES[name] for name in nodes.split()], num_replicas)
    return [
        " ".join(name for name, node in NODES.items() if node.matches(selector))
        for selector in (placement.selectors()[-1], placement.draft_labels)
    ]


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


def test_no_rank_runs_on_a_node_that_is_reserved_for_drafters():
    assert separate("")[0] == separate("h100 reserved", draft_gpu="shared")[0] == "h100 l4"
    placement = Placement.plan(ServeConfig(tensor_parallel_size=3), True, False, {})
    with pytest.raises(ConfigError, match=r"3 rank.* have room for 2"):
        placement.check({"CPU": 16, "GPU": 3}, [NODES["h100"], NODES["reserved"]])


def test_drafters_take_the_reserved_nodes_if_all_fit_there():
    assert separate("h100 reserved")[1] == "reserved"
    assert separate("h100 l4 reserved", num_draft_workers=2)[1] == "h100 l4 reserved"
    assert separate("h100 l4 reserved", num_replicas=2)[1] == "h100 l4 reserved"


@pytest.mark.parametrize(
    "labels",
    [{"gpu": "L4"}, {"gpu": "in(T4, L4)"}, {"gpu": "!H100"}, {"zone": "a", "gpu": "L4"}],
    ids=str,
)
def test_ranks_avoid_the_nodes_of_draft_labels(labels):
    assert separate("h100 l4", draft_labels=labels)[0] == "h100"


def test_ranks_join_the_drafters_if_they_have_no_room_elsewhere():
    assert separate("h100 l4", draft_labels={"zone": "a"})[0] == "h100 l4"
    assert separate("h100 l4", num_replicas=2, draft_labels={"gpu": "L4"})[0] == "h100 l4"


def test_before_any_node_has_come_ranks_avoid_only_a_lone_label():
    assert separate("", draft_labels={"gpu": "L4"}) == ["h100", "l4"]
    assert separate("", draft_labels={"zone": "a", "gpu": "L4"})[0] == "h100 l4"
    assert separate("", draft_labels={"zone": "a"}, target_labels={"gpu": "H100"})[0] == "h100"


def test_target_labels_have_the_last_word():
    both = {"gpu": "L4"}
    assert separate("h100 l4", draft_labels=both, target_labels=both) == ["l4", "l4"]
    assert separate("", target_labels={"specray/role": "draft"})[0] == "reserved"


def test_an_actor_finds_its_gpu_among_the_visible_ones():
    assert gpu_index([3], None) == 3
    assert gpu_index(["6"], "4,6,7") == 1
    assert gpu_index(["GPU-b"], "GPU-a,GPU-b") == 1


def test_a_profile_may_name_only_proposers_that_run(tiny):
    config = ServeConfig(model=tiny, profiles={"fast": {"proposers": "head"}})
    with pytest.raises(ConfigError, match="the profile fast needs head"):
        resolve_for_serving(config, has_gpu=False)
