"""From a target's name to its planner."""

from llmconv.convert.deepspeed import plan_deepspeed
from llmconv.convert.neuron import plan_neuron
from llmconv.convert.plan import Plan
from llmconv.convert.repairs import Repairs
from llmconv.options import Options
from llmconv.policies.binding import Source

PLANNERS = {"neuron": plan_neuron, "deepspeed": plan_deepspeed}


def make_plan(source: Source, options: Options, repairs: Repairs) -> Plan:
    """Reads no weights. Raises UnsupportedError for whatever the runtime would get wrong."""
    return PLANNERS[options.target](source, options, repairs)
