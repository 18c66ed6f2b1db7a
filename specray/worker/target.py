"""One rank of the target. It carries out a plan: update the table, verify, and then draft."""

from specray.protocol.plans import Plan, Result
from specray.worker.checks.graphs import check_graphs
from specray.worker.drafters.base import Drafter
from specray.worker.drafters.chain import ChainDrafter
from specray.worker.runner import Runner
from specray.worker.stopwatch import Stopwatch
from specray.worker.verifier import Verifier
from specray.worker.warm_up import target_warm_up


class Target:
    """All ranks must make theirs together."""

    def __init__(self, runner: Runner, warm_up: bool = True) -> None:
        self.runner = runner
        self.verifier = Verifier(runner)
        chains = ChainDrafter(runner, "head", self.verifier.constraints) if runner.head else None
        self.drafter: Drafter | None = chains
        self._stopwatch = Stopwatch(runner.model.ops.device)
        runner.set_epilogues(
            self.verifier.acceptor.epilogues, chains.ranker.epilogues if chains else ()
        )
        if runner.settings.checks_at_start:
            check_graphs(runner, verifies=True)
        for plan in target_warm_up(runner) if warm_up else ():
            self.execute(plan)

    def execute(self, plan: Plan) -> Result:
        """Without grammars, it waits for the device only after everything has been launched."""
        with self.runner.step():
            return self._execute(plan)

    def _execute(self, plan: Plan) -> Result:
        sequences = self.runner.table.sequences
        self._apply_changes(plan)
        read_verdicts, verdicts = self.verifier.verify(plan.chunks), None
        if any(sequences[order.seq_id].sampling.grammar for order in plan.orders):
            verdicts = read_verdicts()  # a draft's masks depend on the tokens before it
        orders = {each.seq_id: each for each in plan.orders if not sequences[each.seq_id].has_ended}
        if not (self.drafter and orders):
            return Result(read_verdicts() if verdicts is None else verdicts)
        self._stopwatch.start()
        read_drafts = self.drafter.draft(list(orders.values()))
        self._stopwatch.stop()
        verdicts, drafts = read_verdicts() if verdicts is None else verdicts, read_drafts()
        for draft in drafts:
            sequence, order = sequences[draft.seq_id], orders[draft.seq_id]
            sequence.held_draft = draft
            sequence.held_chances = order.chances if order.cutoff else None
        return Result(verdicts, drafts, self._stopwatch.seconds)

    def _apply_changes(self, plan: Plan) -> None:
        runner, table = self.runner, self.runner.table
        runner.staging.reset()
        for seq_id in plan.released:
            table.remove(seq_id)
            self.verifier.remove(seq_id)
        for admission in plan.admitted:
            table.add(admission)
            self.verifier.add(admission)
        runner.apply_blocks(plan.blocks, plan.copies)
