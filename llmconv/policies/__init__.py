"""What each family computes and how it stores its weights. A policy knows no target."""

import importlib
import pkgutil

from llmconv.policies import families
from llmconv.policies.policy import Policy

MODEL_TYPES = tuple(sorted(module.name for module in pkgutil.iter_modules(families.__path__)))


def policy_for(model_type: str) -> Policy:
    """The policy for one of MODEL_TYPES. Each family is imported alone, so none can break another."""
    if model_type not in MODEL_TYPES:
        raise KeyError(model_type)
    return importlib.import_module(f"{families.__name__}.{model_type}").POLICY
