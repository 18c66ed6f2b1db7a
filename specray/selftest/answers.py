"""Compares a way to decode with the answers of plain decoding on one rank.

Where rounding may differ, one other token would change all that follows. So a request that leaves
its answer starts again from the answer, and each position is compared after the same context.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from statistics import mean
from typing import NamedTuple

from specray.protocol.checks import Check
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Chunk, Verdict
from specray.worker.checks.requests import Requests

_SAMPLINGS = Sampling(), Sampling(0.7, seed=1), Sampling(1.0, top_p=0.9, seed=2)
_PROMPT_LENS = 21, 9, 4
_ANSWER_LEN = 20
NUM_REQUESTS = len(_SAMPLINGS)
_NUM_COMPARED, _NUM_REPORTED = 3, 10  # of the likeliest tokens at a position
_DRAFT_LEN = 4

Top = Sequence[tuple[int, float]]  # the likeliest tokens, with their log-probabilities


class Answer(NamedTuple):
    token_ids: list[int]  # the prompt's too
    tops: list[Top]  # for each generated token


class Tolerance(NamedTuple):
    logprob: float  # the mean difference
    share: float  # of the positions at which another token is sampled


EXACT = Tolerance(0, 0)
Propose = Callable[[Requests, int, Sequence[int], int], Chunk]  # seq_id, the right tokens, step


def decode_plainly(requests: Requests) -> list[Answer]:
    """One request at a time, so that the comparisons also change the batch."""
    chance, answers = random.Random(0), []
    for seq_id, (sampling, length) in enumerate(zip(_SAMPLINGS, _PROMPT_LENS, strict=True)):
        prompt = chance.choices(range(requests.runner.model.spec.vocab_size), k=length)
        requests.admit(seq_id, prompt, sampling._replace(logprobs=_NUM_REPORTED))
        results = [requests.read_prompt(seq_id)]
        results += [requests.step([requests.decode(seq_id)]) for _ in range(_ANSWER_LEN - 1)]
        tops: list[Top] = [result.verdicts[0].logprobs[0].top for result in results]
        answers.append(Answer(list(requests.token_ids(seq_id)), tops))
    return answers


def compare_speculation(requests: Requests, answers: list[Answer], allowed: Tolerance) -> Check:
    return _compare("speculation", requests, answers, _propose_in_turn, allowed)


def compare_ranks(requests: Requests, answers: list[Answer], allowed: Tolerance) -> Check:
    return _compare("ranks", requests, answers, lambda own, seq_id, *_: own.decode(seq_id), allowed)


def _compare(
    kind: str, requests: Requests, answers: list[Answer], propose: Propose, allowed: Tolerance
) -> Check:
    differences, strays = [], []
    for logprobs in (_NUM_REPORTED, None):  # steps that report them sample in another way
        for answer, position, verdict, index in _follow(requests, answers, propose, logprobs):
            strays.append(verdict.token_ids[index] != answer.token_ids[position])
            if logprobs:
                expected = answer.tops[position - len(answer.token_ids)]
                differences.append(_measure_difference(expected, verdict.logprobs[index].top))
    difference, problem = mean(differences), None
    if not difference <= allowed.logprob:  # or NaN
        problem = f"changes log-probabilities by {difference:.2g} on average"
    elif mean(strays) > allowed.share:
        problem = f"changes {sum(strays)} of {len(strays)} tokens"
    return Check(kind, "decoding", problem, difference if difference < 1 else 1.0)


def _follow(
    requests: Requests, answers: list[Answer], propose: Propose, logprobs: int | None
) -> Iterator[tuple[Answer, int, Verdict, int]]:
    """Yields each position of each answer, with the verdict that sampled it and its index there."""
    positions = {i: len(each.token_ids) - len(each.tops) for i, each in enumerate(answers)}
    starting = set(positions)
    for step in count():
        if not positions:
            return
        verdicts: list[Verdict] = []
        for seq_id in sorted(starting):
            sampling = _SAMPLINGS[seq_id]._replace(logprobs=logprobs)
            requests.admit(seq_id, answers[seq_id].token_ids[: positions[seq_id]], sampling)
            verdicts += requests.read_prompt(seq_id).verdicts
        if not starting:
            rests = {i: answers[i].token_ids[position:] for i, position in positions.items()}
            chunks = [propose(requests, seq_id, rest, step) for seq_id, rest in rests.items()]
            verdicts += requests.step(chunks, _DRAFT_LEN).verdicts
        starting = set()
        for verdict in verdicts:
            answer, start = answers[verdict.seq_id], positions.pop(verdict.seq_id)
            for index, right in enumerate(answer.token_ids[start : start + len(verdict.token_ids)]):
                yield answer, start + index, verdict, index
                if has_left := verdict.token_ids[index] != right:
                    break
            if start + index + 1 < len(answer.token_ids):
                positions[verdict.seq_id] = start + index + 1
                starting |= {verdict.seq_id} if has_left else set()


def _propose_in_turn(requests: Requests, seq_id: int, right: Sequence[int], step: int) -> Chunk:
    """A right chain, a chain that goes wrong, a tree, and the head's own draft."""
    runner, turn = requests.runner, (step + seq_id) % 4
    first, second, third, fourth = [*right, 0, 0, 0][:_DRAFT_LEN]
    wrong, wrong_third = ((x + 1) % runner.model.spec.vocab_size for x in (first, third))
    if turn == 0:
        return requests.decode(seq_id, [first, second, third, fourth])
    if turn == 2 and not (runner.is_recurrent or runner.settings.rejection):
        # The right path lies behind a wrong one, so its cache entries have to move.
        return requests.decode(seq_id, [wrong, second, first, second], [-1, 0, -1, 2])
    if turn == 3 and runner.head:
        return Chunk(seq_id, 1, True, _DRAFT_LEN)
    return requests.decode(seq_id, [first, second, wrong_third, fourth])


def _measure_difference(expected: Top, actual: Top) -> float:
    """A token that is not among the reported ones is at most as likely as the last of them."""
    by_id, least = dict(actual), actual[-1][1]
    return mean(abs(own - by_id.get(token, least)) for token, own in expected[:_NUM_COMPARED])
