import torch_neuronx  # noqa: F401
from libneuronxla import neuron_xla_compile


def compile_hlo_module(name):
    return neuron_xla_compile(name.encode(), "", cache_key=name)
