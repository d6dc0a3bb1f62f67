"""What a target says about how its runtime reads the tokenizer and the generation settings."""

from dataclasses import dataclass

Version = tuple[int, int]  # of transformers: major and minor

TRANSFORMERS_5: Version = (5, 0)


def spelt(version: Version) -> str:
    return "{}.{}".format(*version)


@dataclass(frozen=True, kw_only=True)
class TextReader:
    """The defaults describe a runtime that uses llmconv's own transformers, and its `generate`."""

    oldest: Version = TRANSFORMERS_5  # the oldest transformers that the artifact's README allows
    newest: Version | None = None  # the newest, or None if llmconv's own will do
    stops_by_config: bool = False  # it takes its stop tokens from config.json's eos_token_id
    # Python that makes `output`, rows of ids that start with the prompt, from `model`, `folder` and `ids`.
    generate_lines: str | None = None

    def allows(self, version: Version) -> bool:
        return self.oldest <= version <= (self.newest or version)
