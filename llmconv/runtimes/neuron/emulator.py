"""What transformers-neuronx's graphs compute, and where they round. File names in comments are the library's.

The graphs round after every operation, and accumulate products and all-reduces in f32. Cutting a matrix by its
outputs changes no value, so only the two products that are summed across ranks are cut here.
"""

import bisect
from math import inf

import torch
from torch import Tensor

from llmconv.policies.spec import place_of
from llmconv.runtimes.arithmetic import Arithmetic, activate, head_product, normalise
from llmconv.runtimes.attention import (
    Cache,
    Step,
    alibi_slopes,
    distances,
    positions_of,
    quarter_turn,
    query_blocks,
    rotary_terms,
)
from llmconv.runtimes.emulator import Emulator, LayerState, Trace, Weights
from llmconv.runtimes.neuron.classes import token_buckets
from llmconv.runtimes.neuron.files import NeuronFiles
from llmconv.runtimes.neuron.recipe import recipe_for


class NeuronEmulator(Emulator):
    files: NeuronFiles
    # hlo.py's mask for GPT-J leaves only the first token visible. By default it is run as it was intended.
    gptj_mask_as_written = False

    def __init__(self, files: NeuronFiles, device: torch.device) -> None:
        super().__init__(files, device)
        self.model_class = files.model_class
        self.recipe = recipe_for(self.model_class, self.spec, self.options)
        self.gptj = self.model_class.model_type == "gptj"
        self.mask_fill = -65536.0 if self.gptj else -30000.0  # gptj/hlo.py, layers/attention.py
        self.half_scores = not self.gptj
        self.fixed_eps = self.spec.norm == "layer"

    def _read_ends(self, stage: str) -> Weights:
        roles = self.files.ends().items()
        return {role: lazy.load(torch.float32) for role, lazy in roles if place_of(role, None).stage == stage}

    def load_layer(self, index: int) -> Weights:
        return {role: self._f32(lazy.load(torch.float32)) for role, lazy in self.files.layer(index).items()}

    def embed(self, ends: Weights, ids: Tensor, positions: Tensor, math: Arithmetic) -> Tensor:
        """On the host, in f32."""
        hidden = ends["embed.weight"][ids].float()
        if "positions.weight" in ends:
            hidden = hidden + ends["positions.weight"][positions + self.spec.position_offset]
        if self.spec.embed_norm:
            weight, bias = ends["embed_norm.weight"], ends["embed_norm.bias"]
            hidden = normalise(hidden, "layer", self.files.embed_norm_eps, weight, bias)
        return math.round(hidden)

    def logits(self, ends: Weights, hidden: Tensor, math: Arithmetic) -> Tensor:
        logits = math.round(head_product(self._norm(ends, "final_norm", hidden, math), ends["head.weight"]))
        return math.round(logits + ends["head.bias"]) if "head.bias" in ends else logits

    def layer(
        self,
        weights: Weights,
        index: int,
        hidden: Tensor,
        step: Step,
        math: Arithmetic,
        state: LayerState,
        attention: Tensor | None = None,
    ) -> Trace:
        spec = self.spec
        normed = self._norm(weights, "attn_norm", hidden, math)
        q, k, v = (self._heads(self._linear(weights, part, normed, math)) for part in "qkv")
        q, k = self._rotated(q, step, math), self._rotated(k, step, math)
        root = spec.head_dim**0.5
        q = q / root if self.gptj else math.round(q / math.constant(root))
        context = self._merged(self._attend(q, k, v, spec.windows[index], step, math, state))
        own = self._summed_over_ranks(weights, "o", context, spec.head_dim, math)
        residual = math.round(hidden + (own if attention is None else attention))

        if spec.wiring != "parallel-shared-norm":
            normed = self._norm(weights, "mlp_norm", residual if spec.wiring == "sequential" else hidden, math)
        margin = None
        if spec.experts:
            update, margin = self._mixture(weights, normed, math)
        else:
            units = self._activated(self._linear(weights, "gate" if spec.gated else "up", normed, math), math)
            if spec.gated:
                units = math.round(units * self._linear(weights, "up", normed, math))
            update = self._summed_over_ranks(weights, "down", units, 1, math)
        return Trace(self._merged(k), context, own, math.round(residual + update), margin)

    def _norm(self, weights: Weights, part: str, hidden: Tensor, math: Arithmetic) -> Tensor:
        weight, bias = weights[f"{part}.weight"], weights.get(f"{part}.bias")
        return math.round(normalise(hidden, self.spec.norm, self.spec.eps, weight, bias))

    def _linear(self, weights: Weights, part: str, values: Tensor, math: Arithmetic) -> Tensor:
        return math.linear(values, weights[f"{part}.weight"].T, weights.get(f"{part}.bias"))

    def _activated(self, values: Tensor, math: Arithmetic) -> Tensor:
        if self.spec.activation == "silu":
            return math.round(values * math.round(values.sigmoid()))
        return math.round(activate(values, self.spec.activation))

    def _summed_over_ranks(self, weights: Weights, part: str, values: Tensor, unit: int, math: Arithmetic) -> Tensor:
        """Inputs are padded at the end to whole units for each rank. Rank 0 alone adds the bias."""
        share = -(-values.shape[-1] // (unit * self.options.degree)) * unit
        pieces = zip(values.split(share, -1), weights[f"{part}.weight"].split(share, 1), strict=True)
        bias = weights.get(f"{part}.bias")
        partials = (math.linear(x, matrix.T, None if rank else bias) for rank, (x, matrix) in enumerate(pieces))
        return math.round(sum(partials, values.new_zeros(())))

    def _rotated(self, heads: Tensor, step: Step, math: Arithmetic) -> Tensor:
        rotary = self.spec.rotary
        if rotary is None:
            return heads
        cos, sin = map(math.round, rotary_terms(rotary, step.slots()))
        terms = heads[..., : rotary.dim] * cos, quarter_turn(heads[..., : rotary.dim], rotary) * sin
        if self.model_class.prompt_graph:  # GPT-J and NeoX rotate in one matrix product, and so round once
            terms = math.round(terms[0]), math.round(terms[1])
        return torch.cat([math.round(terms[0] + terms[1]), heads[..., rotary.dim :]], -1)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, step: Step, math: Arithmetic, state: LayerState
    ) -> Tensor:
        cached = state.caches.setdefault(0, Cache()).extend(k, v)
        k, v = (heads.repeat_interleave(self.spec.heads // self.spec.kv_heads, 1) for heads in cached)
        rows, total = step.mask.shape
        buckets = self.recipe.prompt_buckets
        prompt_end = min(step.prompt_length, buckets[-1]) if buckets and step.prompt_length > 1 else 0
        results = []
        for prompt, first, last in ((True, step.start, prompt_end), (False, max(step.start, prompt_end), total)):
            # GPT-J takes no notice of start_ids, and neither does a prompt graph of batch size 1 (hlo.py).
            ignored = self.gptj or (prompt and self.options.batch_size == 1)
            mask = torch.ones_like(step.mask) if ignored else step.mask
            for low, high in query_blocks(first, last, rows * self.spec.heads * total):
                scores = q[:, :, low - step.start : high - step.start] @ k[:, :, :high].mT
                scores = math.round_unwatched(scores) if self.half_scores else scores
                if self.spec.positions == "alibi":
                    slopes = alibi_slopes(self.spec.heads).to(scores)[:, None, None]
                    scores = math.round_unwatched(scores + slopes * positions_of(mask)[:, None, None, :high])
                back = distances(low, high, scores.device)
                visible = (back >= 0) & mask[:, None, None, :high]
                if window:  # a prompt graph sees one token too many (sparse_attn_utils.py)
                    visible = visible & (back < window + prompt)
                if self.gptj and self.gptj_mask_as_written:
                    visible = visible & (torch.arange(high, device=back.device) == 0)
                if state.scores:
                    state.scores.include(scores, visible, step.mask[:, low:high])
                empty = self._empty_slots(low, high, prompt, step)
                results.append(self._weighted(scores, visible, back, empty, v[:, :, :high], prompt, math))
        return torch.cat(results, 2)

    def _empty_slots(self, low: int, high: int, prompt: bool, step: Step) -> Tensor:
        """For each query, how many masked slots its graph holds beyond the tokens so far. They count as zeros."""
        slots = range(low, high)
        if prompt:
            buckets = self.recipe.prompt_buckets
            size = buckets[min(bisect.bisect_left(buckets, step.prompt_length), len(buckets) - 1)]
            counts = [size - slot - 1 for slot in slots]
        else:
            buckets = token_buckets(self.options.max_length)
            floor = 0 if self.model_class.prompt_graph else step.prompt_length - 1  # a call picks one bucket
            sizes = [buckets[min(bisect.bisect_right(buckets, max(slot, floor)), len(buckets) - 1)] for slot in slots]
            counts = [size - slot - self.gptj for size, slot in zip(sizes, slots, strict=True)]
        return torch.tensor(counts, device=step.mask.device)[:, None]

    def _weighted(
        self, scores: Tensor, visible: Tensor, back: Tensor, empty: Tensor, v: Tensor, prompt: bool, math: Arithmetic
    ) -> Tensor:
        rounded = math.round_unwatched
        fill = math.constant(self.mask_fill) if self.half_scores else self.mask_fill
        scores = torch.where(visible, scores, torch.where(back < 0, -inf, fill))
        top = scores.amax(-1, keepdim=True).clamp(min=fill)
        leak = empty * (fill - top).exp()
        if prompt and self.model_class.half_softmax:
            terms = rounded(rounded(scores - top).exp())
            return math.round(rounded(terms / rounded(terms.sum(-1, keepdim=True) + leak)) @ v)
        terms = (scores - top).exp()
        total = terms.sum(-1, keepdim=True) + leak
        if prompt or self.gptj:
            return math.round(rounded(terms / total) @ v)
        # The one-token graph adds the cache's share to the token's own, and divides last (layers/attention.py).
        terms, queries = rounded(terms), scores.shape[2]
        own = terms[..., -queries:].diagonal(dim1=2, dim2=3)[..., None] * v[:, :, -queries:]
        earlier = terms.masked_fill(back == 0, 0) @ v
        return math.round(math.round(math.round(earlier) + math.round(own)) / rounded(total))

    def _mixture(self, weights: Weights, normed: Tensor, math: Arithmetic) -> tuple[Tensor, Tensor]:
        """Experts are laid end to end, padded at the end, and cut by rank (mixtral/model.py).

        Where that cut misses their boundaries, a piece runs under its neighbour's routing weight.
        """
        spec, degree, tokens = self.spec, self.options.degree, normed.flatten(0, 1)
        logits = self._linear(weights, "router", tokens, math)
        terms = math.round(math.round(logits - logits.amax(-1, keepdim=True)).exp())
        # Ties are common in half precision. torch.topk breaks them at will, and the graph for the lower index.
        order = math.round(terms / math.round(terms.sum(-1, keepdim=True))).sort(descending=True, stable=True)
        shares, chosen = (part[:, : spec.experts_per_token] for part in order)
        shares = math.round(shares / math.round(shares.sum(-1, keepdim=True)))
        ranked = torch.cat([logits.sort(descending=True).values, torch.full_like(logits[:, :1], -inf)], -1)
        margin = ranked[:, spec.experts_per_token - 1] - ranked[:, spec.experts_per_token]

        pieces = max(degree, spec.experts)
        width = -(-spec.experts * spec.intermediate // pieces)
        total, partial = torch.zeros_like(tokens), torch.zeros_like(tokens)
        for piece in range(pieces):
            routed, choice = (chosen == piece * spec.experts // pieces).nonzero(as_tuple=True)
            gate, up, down = (
                self._expert_units(weights, part, piece * width, (piece + 1) * width) for part in ("gate", "up", "down")
            )
            inputs = tokens[routed]
            units = math.round(self._activated(math.linear(inputs, gate.T), math) * math.linear(inputs, up.T))
            update = math.round(math.linear(units, down) * shares[routed, choice, None])
            partial[routed] = math.round(partial[routed] + update)
            if (piece + 1) % (pieces // degree) == 0:
                total, partial = total + partial, torch.zeros_like(tokens)
        return math.round(total).view_as(normed), margin.view(normed.shape[:2])

    def _expert_units(self, weights: Weights, part: str, low: int, high: int) -> Tensor:
        """[units, hidden]: a range of the experts' units, counted end to end."""
        size, found = self.spec.intermediate, []
        for expert in range(min(low // size, self.spec.experts - 1), min(-(-high // size), self.spec.experts)):
            matrix = weights[f"expert{expert}_{part}.weight"]
            found.append((matrix.T if part == "down" else matrix)[max(0, low - expert * size) : high - expert * size])
        return found[0] if len(found) == 1 else torch.cat(found)
