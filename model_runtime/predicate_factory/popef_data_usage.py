"""Predicates for `SessionConfig.pred_tensor_data`. By default an accepted anchor takes the user's data."""

from model_runtime._session.policies import PopefDataUsagePolicy
from model_runtime.predicate_factory._factories import Factories

__all__ = [
    "predAnchorsPolicies",
    "predProgramFlowLoad",
    "predProgramFlowMain",
    "predProgramFlowSave",
    "predProgramIndexes",
    "predProgramNotAssigned",
]

_factories = Factories(PopefDataUsagePolicy.USE_USER_DATA, PopefDataUsagePolicy.USE_POPEF_DATA_IF_ANY)
predAnchorsPolicies = _factories.predAnchorsPolicies
predProgramFlowLoad = _factories.predProgramFlowLoad
predProgramFlowMain = _factories.predProgramFlowMain
predProgramFlowSave = _factories.predProgramFlowSave
predProgramIndexes = _factories.predProgramIndexes
predProgramNotAssigned = _factories.predProgramNotAssigned
