"""Which replica gets a request: the one that has most of its prompt cached, unless it is busy."""

import random
import time
from collections import OrderedDict
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from specray.protocol.jobs import Job

_SHORTEST_PREFIX = 32  # tokens; longer ones double, so at least half of a shared prefix is found
_MAX_ENTRIES = 1 << 15  # in each of the two tables
_BUSY_RATIO, _BUSY_MARGIN = 1.5, 4  # against the requests of the least loaded replica
_AVOID_S = 30.0


class PrefixAffinity:
    """The policy, over any hashable names for replicas."""

    def __init__(self) -> None:
        self._replica_by_prefix: OrderedDict[int, Any] = OrderedDict()  # by a prefix's hash
        self._attempts: OrderedDict[str, tuple[str, Any]] = OrderedDict()  # by request, the latest
        self._avoided_until: dict[Any, float] = {}

    def rank(self, job: Job, session: str, loads: dict[Any, int]) -> list[Any]:
        """All replicas, the best first. `session` is the request's id, a dash and its attempt."""
        request_id, now = session.partition("-")[0], time.monotonic()
        earlier, last_replica = self._attempts.get(request_id, (session, None))
        if earlier != session:  # a retry: its replica was lost, which Serve may not know yet
            self._avoided_until[last_replica] = now + _AVOID_S
        avoided = {each: until for each, until in self._avoided_until.items() if until > now}
        self._avoided_until = avoided
        ranking = sorted(loads, key=lambda each: (each in avoided, loads[each], random.random()))
        prefixes = _hash_prefixes(job)
        cached_on = (self._replica_by_prefix.get(prefix) for prefix in reversed(prefixes))
        busy = _BUSY_RATIO * loads[ranking[0]] + _BUSY_MARGIN
        for replica in cached_on:
            if replica in loads and replica not in avoided and loads[replica] <= busy:
                ranking.sort(key=lambda each: each != replica)
                break
        _remember(self._attempts, {request_id: (session, ranking[0])})
        _remember(self._replica_by_prefix, dict.fromkeys(prefixes, ranking[0]))
        return ranking


class PrefixRouter(RequestRouter):
    """Serve's hook. It runs in the Gateway, for calls of `Router.generate`."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity = PrefixAffinity()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        replicas: dict[ReplicaID, RunningReplica] = {r.replica_id: r for r in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        job, session = pending_request.args[0][0], pending_request.metadata.session_id
        return [[replicas[name]] for name in self._affinity.rank(job, session, loads)]


def _hash_prefixes(job: Job) -> list[int]:
    """The shortest first."""
    hashes, start, end = [hash(job.cache_salt)], 0, _SHORTEST_PREFIX
    while end <= len(job.prompt_ids):
        hashes.append(hash((hashes[-1], *job.prompt_ids[start:end])))
        start, end = end, 2 * end
    return hashes[1:]


def _remember(table: OrderedDict[Any, Any], entries: dict[Any, Any]) -> None:
    for key, value in entries.items():
        table[key] = value
        table.move_to_end(key)
    while len(table) > _MAX_ENTRIES:
        table.popitem(last=False)
