"""Dependence analysis: iteration domains, template matching, SSA versions and call counts."""

from lambdapack.analysis.check import check_calls
from lambdapack.analysis.count import count_calls
from lambdapack.analysis.environment import Environment, find_unmet_requirement, make_environment
from lambdapack.analysis.graph import Graph, GraphNode
from lambdapack.analysis.ssa import Dependences, Page, Version
from lambdapack.analysis.template_search import END, START, StatementInstance

__all__ = [
    "END",
    "START",
    "Dependences",
    "Environment",
    "Graph",
    "GraphNode",
    "Page",
    "StatementInstance",
    "Version",
    "check_calls",
    "count_calls",
    "find_unmet_requirement",
    "make_environment",
]
