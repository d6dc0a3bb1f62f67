"""Emulates what transformers-neuronx's graphs compute, and where they round. Comments cite that library's files.

The graphs accumulate matmuls and all-reduces in fp32.
"""

import bisect
from functools import partial
from math import ceil, inf

import torch
from torch import Tensor

from llmconv.emulation.arithmetic import Arithmetic, apply_norm
from llmconv.emulation.attention import Step, alibi_slopes, compute_position_ids, query_blocks
from llmconv.emulation.decoder import DecoderEmulator, LayerWeights
from llmconv.emulation.emulator import CENTER_HEAD, CENTER_KEYS, LayerState, Traits, Weights
from llmconv.numerics import TORCH_DTYPES
from llmconv.policies.roles import get_role_place
from llmconv.reference.rounding import Rounding
from llmconv.targets.neuron.classes import token_buckets
from llmconv.targets.neuron.costs import LONGEST_PROMPT
from llmconv.targets.neuron.files import NeuronFiles
from llmconv.targets.neuron.loading import choose_recipe


class NeuronEmulator(DecoderEmulator):
    """Emulates the class that would load the folder, with the arguments that `loading.py` chooses."""

    files: NeuronFiles
    # The GPT-J mask in hlo.py leaves only the first token visible. By default the emulator uses the intended mask.
    gptj_mask_as_written = False

    def __init__(self, files: NeuronFiles, device: torch.device) -> None:
        super().__init__(files, device)
        self.model_class = files.model_class
        self.recipe = choose_recipe(self.model_class, self.spec, files.options)
        self.gptj = self.model_class.model_type == "gptj"
        self.rotates_in_one_matmul = not self.model_class.has_prefill_graph  # GPT-J and NeoX
        options, cast = files.options, (TORCH_DTYPES[self.options.dtype],)
        repairs = {CENTER_KEYS: "qkv" in self.model_class.biases, CENTER_HEAD: options.dtype != "f32"}
        self.traits = Traits(
            hardware="AWS's compiler and Neuron hardware",
            rounding=Rounding(cast, cast),  # embedding matrices and norms stay in fp32
            mask_fill=-65536.0 if self.gptj else -30000.0,  # gptj/hlo.py, layers/attention.py
            half_scores=not self.gptj,
            fixed_eps=self.spec.norm == "layer",
            fixed_gelu=True,
            fixed_batch_size=options.batch_size,
            longest_prompt=LONGEST_PROMPT,
            prompt_logits=False,
            left_padding=self.recipe.left_padding,
            boundaries=tuple(token_buckets(options.max_length)),
            repairs=frozenset(name for name, applies in repairs.items() if applies),
        )

    def _read_non_layer(self, stage: str) -> Weights:
        roles = self.files.non_layer().items()
        return {role: lazy.load(torch.float32) for role, lazy in roles if get_role_place(role, None).stage == stage}

    def load_layer(self, index: int) -> LayerWeights:
        reads = {role: partial(lazy.load, torch.float32) for role, lazy in self.files.layer(index).items()}
        experts = {role: read for role, read in reads.items() if role.startswith("expert")}
        non_experts = {role: read for role, read in reads.items() if role not in experts}
        return LayerWeights(non_experts, experts, self.device)

    def embed(self, non_layer: Weights, ids: Tensor, positions: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Embeds in fp32, as the library does on the host, and rounds once."""
        hidden = non_layer["embed.weight"][ids].float()
        if "positions.weight" in non_layer:
            hidden = hidden + non_layer["positions.weight"][positions + self.spec.position_offset]
        if self.spec.embed_norm:
            weight, bias = non_layer["embed_norm.weight"], non_layer["embed_norm.bias"]
            hidden = apply_norm(hidden, "layer", self.files.embed_norm_eps, weight, bias)
        return arithmetic.round(hidden)

    def _apply_row_parallel(
        self, weights: LayerWeights, part: str, values: Tensor, unit: int, arithmetic: Arithmetic
    ) -> Tensor:
        """Returns a row-parallel linear layer's output, summed over ranks. Only rank 0 adds the bias.

        The input features are padded at the end, so that each rank gets a multiple of `unit` features.
        """
        shards = self._split_across_ranks(weights, part, values, unit)
        bias = weights.get(f"{part}.bias")
        partials = (arithmetic.linear(x, matrix, None if rank else bias) for rank, (x, matrix) in enumerate(shards))
        return arithmetic.round(sum(partials, values.new_zeros(())))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, step: Step, arithmetic: Arithmetic, state: LayerState
    ) -> Tensor:
        sqrt_head_dim = self.spec.head_dim**0.5
        q = q / sqrt_head_dim if self.gptj else arithmetic.round(q / arithmetic.constant(sqrt_head_dim))
        batch_size, total = step.mask.shape
        buckets = self.recipe.prefill_buckets
        prompt_end = min(step.prompt_length, buckets[-1]) if buckets and step.prompt_length > 1 else 0
        results = []
        for is_prefill, first, last in ((True, step.start, prompt_end), (False, max(step.start, prompt_end), total)):
            # GPT-J ignores start_ids, and so does a prefill graph of batch size 1 (hlo.py).
            ignores_padding = self.gptj or (is_prefill and self.traits.fixed_batch_size == 1)
            mask = torch.ones_like(step.mask) if ignores_padding else step.mask
            for low, high in query_blocks(first, last, batch_size * self.spec.heads * total):
                scores = q[:, :, low - step.start : high - step.start] @ k[:, :, :high].mT
                scores = arithmetic.round_unwatched(scores) if self.traits.half_scores else scores
                if self.spec.positions == "alibi":
                    slopes = alibi_slopes(self.spec.heads).to(scores)[:, None, None]
                    scores = arithmetic.round_unwatched(
                        scores + slopes * compute_position_ids(mask)[:, None, None, :high]
                    )
                distances = step.distances(low, high)
                visible = (distances >= 0) & mask[:, None, None, :high]
                if window:  # a prefill graph sees one token too many (sparse_attn_utils.py)
                    reach = window + 1 if is_prefill else window
                    visible = visible & (distances < reach)
                if self.gptj and self.gptj_mask_as_written:
                    visible = visible & (torch.arange(high, device=distances.device) == 0)
                if state.scores:
                    state.scores.include(scores, visible, step.mask[:, low:high])
                empty = self._count_empty_positions(low, high, is_prefill, step)
                results.append(
                    self._weight_values(scores, visible, distances, empty, v[:, :, :high], is_prefill, arithmetic)
                )
        return torch.cat(results, 2)

    def _count_empty_positions(self, low: int, high: int, is_prefill: bool, step: Step) -> Tensor:
        """Returns, for each query, how many masked cache positions its graph has beyond the tokens so far.

        These positions add to the softmax denominator, and their values are zeros.
        """
        cache_positions = step.get_cache_positions(low, high).tolist()
        if is_prefill:
            buckets = self.recipe.prefill_buckets
            size = buckets[min(bisect.bisect_left(buckets, step.prompt_length), len(buckets) - 1)]
            counts = [size - cache_position - 1 for cache_position in cache_positions]
        else:
            buckets = token_buckets(self.options.max_length)
            floor = 0 if self.model_class.has_prefill_graph else step.prompt_length - 1  # a call picks one bucket
            sizes = [
                buckets[min(bisect.bisect_right(buckets, max(cache_position, floor)), len(buckets) - 1)]
                for cache_position in cache_positions
            ]
            counts = [size - cache_position for size, cache_position in zip(sizes, cache_positions, strict=True)]
            if self.gptj:
                counts = [count - 1 for count in counts]
        return torch.tensor(counts, device=step.mask.device)[:, None]

    def _weight_values(
        self,
        scores: Tensor,
        visible: Tensor,
        distances: Tensor,
        empty: Tensor,
        v: Tensor,
        is_prefill: bool,
        arithmetic: Arithmetic,
    ) -> Tensor:
        """Returns softmax(scores) @ v, with the mask fill and the rounding of the prefill or decode graph."""
        rounded = arithmetic.round_unwatched
        fill = arithmetic.constant(self.traits.mask_fill) if self.traits.half_scores else self.traits.mask_fill
        scores = torch.where(visible, scores, torch.where(distances < 0, -inf, fill))
        max_score = scores.amax(-1, keepdim=True).clamp(min=fill)
        empty_terms = empty * (fill - max_score).exp()
        if is_prefill and self.model_class.half_softmax:
            terms = rounded(rounded(scores - max_score).exp())
            return arithmetic.round(rounded(terms / rounded(terms.sum(-1, keepdim=True) + empty_terms)) @ v)
        terms = (scores - max_score).exp()
        total = terms.sum(-1, keepdim=True) + empty_terms
        if is_prefill or self.gptj:
            return arithmetic.round(rounded(terms / total) @ v)
        # The decode graph adds the cached tokens' term to the new token's term, then divides (layers/attention.py).
        terms, queries = rounded(terms), scores.shape[2]
        current = terms[..., -queries:].diagonal(dim1=2, dim2=3)[..., None] * v[:, :, -queries:]
        earlier = terms.masked_fill(distances == 0, 0) @ v
        return arithmetic.round(
            arithmetic.round(arithmetic.round(earlier) + arithmetic.round(current)) / rounded(total)
        )

    def _mixture(self, weights: Weights, tokens: Tensor, logits: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Returns the output of an MoE layer.

        The library concatenates the experts, pads them at the end, and shards them by rank (mixtral/model.py). If the
        shard boundaries miss the expert boundaries, part of an expert runs with its neighbor's routing weight.
        """
        spec, tp_size = self.spec, self.options.tp_size
        terms = arithmetic.round(arithmetic.round(logits - logits.amax(-1, keepdim=True)).exp())
        # Ties are common in fp16/bf16. The graph picks the lower index, whereas torch.topk picks arbitrarily.
        order = arithmetic.round(terms / arithmetic.round(terms.sum(-1, keepdim=True))).sort(
            descending=True, stable=True
        )
        routing_weights, chosen = (part[:, : spec.experts_per_token] for part in order)
        routing_weights = arithmetic.round(routing_weights / arithmetic.round(routing_weights.sum(-1, keepdim=True)))

        shard_count = max(tp_size, spec.experts)
        shard_width = -(-spec.experts * spec.intermediate // shard_count)  # rounded up
        total, rank_total = torch.zeros_like(tokens), torch.zeros_like(tokens)
        for shard in range(shard_count):
            routed, choice = (chosen == shard * spec.experts // shard_count).nonzero(as_tuple=True)
            gate, up, down = (
                self._slice_experts(weights, part, shard * shard_width, (shard + 1) * shard_width)
                for part in ("gate", "up", "down")
            )
            inputs = tokens[routed]
            activations = arithmetic.round(
                self._activated(arithmetic.linear(inputs, gate.T), arithmetic) * arithmetic.linear(inputs, up.T)
            )
            update = arithmetic.round(arithmetic.linear(activations, down) * routing_weights[routed, choice, None])
            rank_total[routed] = arithmetic.round(rank_total[routed] + update)
            if (shard + 1) % (shard_count // tp_size) == 0:  # the last shard of a rank
                total, rank_total = total + rank_total, torch.zeros_like(tokens)
        return arithmetic.round(total)

    def _slice_experts(self, weights: Weights, part: str, low: int, high: int) -> Tensor:
        """Returns rows `low:high` of the experts' matrices, concatenated along the intermediate dimension."""
        size, found = self.spec.intermediate, []
        first_expert = min(low // size, self.spec.experts - 1)
        end_expert = min(ceil(high / size), self.spec.experts)
        for expert in range(first_expert, end_expert):
            matrix = weights[f"expert{expert}_{part}.weight"]
            found.append((matrix.T if part == "down" else matrix)[max(0, low - expert * size) : high - expert * size])
        return found[0] if len(found) == 1 else torch.cat(found)
