"""A light first stage whose scores predict IoU, and a second stage that refines its top boxes."""

from rpn_cli.methods.base import Method
from rpn_cli.methods.refine.loss import RefineCriterion
from rpn_cli.methods.refine.network import RefineNetwork
from rpn_cli.methods.refine.selection import RefineSelector
from rpn_cli.methods.refine.targets import build_refine_targets

REFINE = Method(RefineNetwork, build_refine_targets, RefineCriterion, RefineSelector)
