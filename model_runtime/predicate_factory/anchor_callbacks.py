"""Predicates for `Session.createQueueManager`. By default an accepted anchor gets a queue."""

from model_runtime._session.policies import AnchorCallbackPolicy
from model_runtime.predicate_factory._factories import Factories

__all__ = [
    "predAnchorsPolicies",
    "predProgramFlowLoad",
    "predProgramFlowMain",
    "predProgramFlowSave",
    "predProgramIndexes",
    "predProgramNotAssigned",
]

_factories = Factories(AnchorCallbackPolicy.BIND_USER_CB, AnchorCallbackPolicy.BIND_EMPTY_CB)
predAnchorsPolicies = _factories.predAnchorsPolicies
predProgramFlowLoad = _factories.predProgramFlowLoad
predProgramFlowMain = _factories.predProgramFlowMain
predProgramFlowSave = _factories.predProgramFlowSave
predProgramIndexes = _factories.predProgramIndexes
predProgramNotAssigned = _factories.predProgramNotAssigned
