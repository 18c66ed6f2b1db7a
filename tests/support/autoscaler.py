"""Asks the scheduler of Ray's autoscaler which nodes it would start. Nothing is started."""

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import GangResourceRequest
from ray.core.generated.common_pb2 import LabelSelectorOperator

from specray.config import ServeConfig
from specray.serve.placement import Placement


def nodes_started(node_types, **settings):
    """For a replica's placement group, and for a drafter with its own GPU, each from no nodes.

    `node_types` is the launcher's `available_node_types`, with their resources filled in.
    """
    config = ServeConfig(draft_gpu="own", **settings)
    placement = Placement.plan(config, True, True, {}).separated([], 1)
    group = GangResourceRequest(requests=map(_request, placement.bundles(), placement.selectors()))
    options = placement.drafter_options(0)
    resources = {"CPU": options["num_cpus"], "GPU": options["num_gpus"]}
    drafter = GangResourceRequest(requests=[_request(resources, options["label_selector"] or {})])
    return _schedule(node_types, group), _schedule(node_types, drafter)


def _request(resources, selector):
    operators = LabelSelectorOperator.LABEL_OPERATOR_IN, LabelSelectorOperator.LABEL_OPERATOR_NOT_IN
    rules = [
        (label, operators[rule.startswith("!")], [rule.removeprefix("!")])
        for label, rule in selector.items()
    ]
    return ResourceRequestUtil.make(resources, label_selectors=[rules] if rules else None)


def _schedule(node_types, demand):
    configs = {
        name: NodeTypeConfig(
            name,
            min_worker_nodes=0,
            max_worker_nodes=each["max_workers"],
            resources=each["resources"],
            labels=each.get("labels", {}),
        )
        for name, each in node_types.items()
    }
    request = SchedulingRequest(True, configs, gang_resource_requests=[demand])
    launches = ResourceDemandScheduler().schedule(request).to_launch
    return {launch.instance_type: launch.count for launch in launches}
