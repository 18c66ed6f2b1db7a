"""The two kinds of drafter, as the speculator sees them: a head in the ranks, a model on actors."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from specray.engine.request import Request
from specray.engine.speculator import Load, Outcome, Step
from specray.protocol.drafts import Draft, DraftOrder
from specray.speculation.history import AcceptanceHistory
from specray.speculation.ordering import DrafterTraits, OrderPlanner, PlannedOrder
from specray.speculation.planner import Planner, expected_accepted
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.selection import MAX_AUTO_LEN, DraftSelector, HostDraft, draft_limit

_TIMEOUT_FACTOR = 4  # a draft may take this many times as long as planned
_FIXED_TIMEOUT_S = 2.0  # more, for a request that fixes its length and so asks for its drafts

HostDrafts = Mapping[Request, HostDraft]


class HeadSource:
    """Its orders travel in the target's plan, and its drafts come back with the verdicts."""

    def __init__(self, planner: Planner, history: AcceptanceHistory, traits: DrafterTraits) -> None:
        self.orders = OrderPlanner(planner, history, traits, lambda request: 1)
        self.drafting_s = 0.0  # in the latest step
        self._planned: dict[int, PlannedOrder] = {}  # by seq_id, for the latest plan
        self._in_flight: Sequence[DraftOrder] = ()  # those that it had, until its result is back
        self._drafts: Sequence[Draft] = ()

    def order(self, sampling: list[Request], load: Load, host: HostDrafts) -> list[DraftOrder]:
        host_chances = {}
        for request, (_, chances) in host.items():
            num_assumed = request.num_placeholders + request.num_unverified
            if rest := chances[num_assumed:]:
                host_chances[request] = [prod(chances[: num_assumed + 1]), *rest[1:]]
        planned = self.orders.plan(sampling, load, host_chances).values()
        self._planned = {each.order.seq_id: each for each in planned}
        return [each.order for each in planned]

    def note_sent(self, step: Step) -> None:
        self._in_flight, self._drafts = step.plan.orders, ()

    def note_result(self, outcome: Outcome, is_target_idle: bool) -> None:
        self.drafting_s = outcome.result.draft_s
        if outcome.result.drafts:
            self.orders.probes.note_drafting(self.drafting_s)
        if is_target_idle:
            self._in_flight, self._drafts = (), outcome.result.drafts

    def offer(self, selector: DraftSelector) -> None:
        for order in self._in_flight:
            if planned := self._planned.get(order.seq_id):
                selector.offer_in_flight(order.seq_id, planned.num_nodes, planned.num_expected)
        selector.offer(self._drafts, self.orders.traits.rejection, is_on_device=True)

    def explain_rest(self) -> str:
        return self.orders.explain_rest()


class ModelSource:
    """Its orders are planned while the target runs, and sent as soon as the verdict is there."""

    def __init__(
        self,
        planner: Planner,
        history: AcceptanceHistory,
        traits: DrafterTraits,
        client: DraftModelClient,
        clock: Callable[[], float],
    ) -> None:
        self.client = client
        self.orders = OrderPlanner(planner, history, traits, client.lag)
        self.planned: dict[Request, PlannedOrder] = {}  # to follow the latest plan
        self._planner = planner
        self._history = history
        self._clock = clock
        self._sampling: list[Request] = []  # of the latest plan, until the orders are sent
        self._host_drafts: HostDrafts = {}
        self._sent: dict[Request, DraftOrder] = {}
        self._ready: list[Draft] = []
        self._reading_s = self._planned_s = self._grace_s = self._spent_s = 0.0
        self._verify_share = 1.0  # of the next step's time, if the planned orders are sent
        self._timing: tuple[list[int], float, float] | None = None  # for the cost curve

    def prepare(self, step: Step, running: list[Request], load: Load, host: HostDrafts) -> None:
        """`load` is that of the step after this one."""
        traits, planner = self.orders.traits, self._planner
        self.client.release(step.plan.released)
        if self._timing:
            lengths, seconds, reading_s = self._timing
            planner.observe_drafting(lengths, step.load, seconds, reading_s)
        self._timing, self._sampling, self._host_drafts = None, step.sampling, host
        exposed = 1 - self.client.hit_rate if traits.drafts_ahead else 1.0
        if any(map(draft_limit, step.prefilling)):
            self._read_prompts(step.prefilling, running, load, exposed)
        self.planned = planned = self.orders.plan(step.sampling, load, {}, exposed)
        if not planned:
            return
        lag = sum(each.lag for each in planned.values())
        self._reading_s = float(planner.reading_seconds([lag])[0])
        longest = [each.order.num_tokens for each in planned.values()]
        self._planned_s = self._reading_s + planner.drafting_seconds(longest, load)
        if any(request.job.speculation.num_tokens for request in planned):
            self._grace_s, self._verify_share = _FIXED_TIMEOUT_S, 1.0
        else:
            lengths = [each.length for each in planned.values()]
            num_nodes = sum(each.num_nodes for each in planned.values())
            self._grace_s = verify_s = float(planner.verify_seconds(load, num_nodes))
            drafting_s = exposed * planner.drafting_seconds(lengths, load)
            self._verify_share = verify_s / (verify_s + drafting_s)
        if traits.drafts_ahead and not step.prefilling:
            self._draft_ahead(step)

    def send_orders(self, may_wait: bool) -> None:
        """Once for each plan, after its verdicts. A busy drafter has to be waited for first."""
        if not self._sampling or (self.client.is_busy and not may_wait):
            return
        start = self._clock()
        requests = [each for each in self._sampling if each.seq_id >= 0 and not each.finish_reason]
        self._sampling = []
        self._ready = self.client.collect_earlier(requests, self._grace_s)
        self._sent = orders = self._still_needed(len(requests))
        if orders:
            self.client.order(orders, _TIMEOUT_FACTOR * self._planned_s + self._grace_s)
        self._spent_s = self._clock() - start

    def wait(self, since: float) -> tuple[list[Draft], float]:
        """The drafts, and the seconds that they took. The engine has been back since `since`."""
        sent, drafts, spent_s = self._sent, self._ready, self._spent_s
        self._sent, self._ready, self._spent_s = {}, [], 0.0
        if sent:
            new = self.client.collect(list(sent))
            spent_s += self._clock() - since
            self.orders.probes.note_drafting(spent_s)
            if not drafts:
                self._note_timing(sent, new, spent_s)
            drafts = drafts + new
        return drafts, spent_s

    def explain_rest(self) -> str:
        links = [link for link in self.client.links.values() if link.alive]
        if not links:
            return "no drafter is running"
        if all(link.late for link in links):
            return "it missed a deadline, and has not answered since"
        return self.orders.explain_rest()

    def _note_timing(
        self, sent: dict[Request, DraftOrder], drafts: list[Draft], seconds: float
    ) -> None:
        """A long catch-up says little about drafting, so it counts only in a probe."""
        curve = self._planner.costs.draft
        is_probe = curve is not None and curve.is_stale
        if not is_probe and max(self.planned[request].lag for request in sent) > MAX_AUTO_LEN + 1:
            return
        reading_s = self._reading_s if is_probe else 0.0
        if len(drafts) == len(sent):
            self._timing = count_depths(drafts), seconds, reading_s
        elif seconds > self._planned_s:  # it was late, so it takes at least this long
            self._timing = [order.num_tokens for order in sent.values()], seconds, reading_s

    def _still_needed(self, num_requests: int) -> dict[Request, DraftOrder]:
        """The planned orders, less those that the verdicts have made needless.

        A draft from the host that has been right so far goes on, and costs no drafting time.
        Neither do a grammar's forced tokens, on each of which the drafter would spend a pass.
        """
        served, orders = {draft.seq_id for draft in self._ready}, {}
        from_host = with_orders = 0.0  # expected tokens
        for request, (order, length, _, _, num_expected) in self.planned.items():
            room = 0 if request.finish_reason else request.max_draft_len
            if request.seq_id != order.seq_id or order.seq_id in served or room <= 0:
                continue
            host = self._host_drafts.get(request)
            own = expected_accepted(host.chances_after(request)[:length]) if host else 0.0
            if num_forced := min(len(request.forced), length):
                chances = [self._history.drafter_chance(request)] * (length - num_forced)
                own, num_expected = max(own, num_forced), num_forced + expected_accepted(chances)
            from_host += own
            with_orders += own if own > num_expected else num_expected
            if own < num_expected:
                orders[request] = order.at_most(room)
        is_faster = num_requests + from_host >= (num_requests + with_orders) * self._verify_share
        return {} if from_host and is_faster else orders

    def _read_prompts(
        self, prefilling: list[Request], running: list[Request], load: Load, exposed: float
    ) -> None:
        """The drafter reads a prompt while the target does, if it will be used for the answer."""
        context = sum(len(request.token_ids) for request in running)
        as_decoding = Load(len(running), context, context, context / len(running))
        wanted = self.orders.would_use(running, as_decoding, exposed)
        self.client.send({r: DraftOrder(r.seq_id, 0) for r in prefilling if r in wanted})

    def _draft_ahead(self, step: Step) -> None:
        """While the target verifies these drafts, have the next ones made for likely outcomes."""
        chunks, orders = {chunk.seq_id: chunk for chunk in step.plan.chunks}, {}
        for request, planned in self.planned.items():
            *_, length, draft = chunks[request.seq_id]
            # Its tokens must be known up to the draft, and branches do not follow a grammar.
            if request.num_placeholders > 1 or request.job.sampling.grammar:
                continue
            assumed = draft.first(length).as_chain().token_ids if draft else []
            chances = self._history.calibration(request).table
            orders[request] = DraftOrder(
                request.seq_id, planned.length, (), chances, assumed, planned.order.cutoff
            )
        num_verified = sum(chunk.max_draft_len for chunk in chunks.values())
        lengths = [order.num_tokens for order in orders.values()]
        if orders and (num_branches := self._planner.branches(lengths, num_verified, step.load)):
            self.client.send(orders, num_branches)


def count_depths(drafts: Sequence[Draft]) -> list[int]:
    """The passes that each draft took: one for each token of its chain."""
    return [len(draft.as_chain().token_ids) for draft in drafts]
