"""Made-up cost curves, so that the planner's decisions do not depend on the test's machine."""

from specray.speculation.costs import CostCurve, Costs


class FixedCurve(CostCurve):
    def observe(self, passes, context, seconds, num_pairs=0):
        pass


def roofline(floor=0.1, ridge=8, draft_share=0.08):
    """A pass costs `floor` up to `ridge` tokens, and in proportion beyond."""
    curves = [FixedCurve([1, ridge], [floor * share] * 2) for share in (1, draft_share)]
    return Costs(*curves)
