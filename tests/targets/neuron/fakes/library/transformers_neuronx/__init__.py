"""Has the outline of transformers-neuronx, so that the worker can be tested where the library is absent."""

from transformers_neuronx import compiler as compiler
