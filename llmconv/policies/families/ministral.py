"""Ministral: Mistral with its sliding window only on the layers that `layer_types` names."""

from llmconv.policies.families import mistral

POLICY = mistral.POLICY
