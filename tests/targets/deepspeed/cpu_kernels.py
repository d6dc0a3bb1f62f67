"""DeepSpeed's compiled extension in PyTorch, so that its real layer classes run on a CPU.

It keeps the extension's state and side effects, and fails where the real one would misread its input in silence.
"""

import torch
import torch.nn.functional as F

RELU, GATED_GELU = 2, 3


class CpuKernels:
    def __init__(self):
        self.tokens, self.caches = 1, {}

    def __getattr__(self, name):
        if name.endswith("_fp32"):
            return object.__getattribute__(self, name.removesuffix("_fp32"))
        raise AttributeError(name)

    def allocate_workspace(self, hidden, heads, prompt, batch_size, layers, tp_size, external, rank, most, least):
        self.batch_size, self.capacity = batch_size, most

    def reset_cache(self):
        self.tokens = 1

    release_workspace = retake_workspace = reset_cache

    def qkv_gemm(self, x, weight, scale, bias, gamma, beta, eps, add_bias, *_):
        normed = F.layer_norm(x, gamma.shape, gamma, beta, eps)
        return self.linear_layer(normed, weight, bias, add_bias), normed

    def rms_qkv_gemm(self, x, weight, scale, gamma, eps, *_):
        normed = F.rms_norm(x, gamma.shape, gamma, eps)
        return normed @ weight, normed

    def linear_layer(self, x, weight, bias, add_bias, *_):
        assert torch.is_tensor(bias)  # the kernel wants one even where it adds none, and then gets uninitialised memory
        return x @ weight + bias if add_bias else x @ weight

    def vector_matmul(self, x, weight, *_):
        return x @ weight

    def softmax(self, scores, mask, alibi, causal, recompute, local, window, _, scale, first_head, tp_size):
        batch_size, heads, new, total = scores.shape
        scores = scores * scale
        if alibi.dim() > 1:
            scores = scores + alibi.view(batch_size, heads * tp_size, 1, total)[:, first_head : first_head + heads]
        if mask.dim() > 1:
            assert (
                mask.is_contiguous()
                and mask.dtype == scores.dtype
                and (len(mask), mask.shape[-1]) == (batch_size, total)
            )
            scores = scores + mask
        if causal:
            scores = scores.masked_fill(torch.ones(new, total).triu(1).bool(), -10000)
        return scores.softmax(-1)

    def softmax_context(self, qkv, mask, turned, halves, pairs, heads, kv_heads, factor, causal, *rest):
        _, _, _, layer, layers, alibi, base, *_ = rest
        (batch_size, new, _), kv_heads = qkv.shape, kv_heads if kv_heads > 0 else heads
        self.tokens = new if new > 1 else self.tokens
        assert batch_size <= self.batch_size and self.tokens <= self.capacity
        q, k, v = (
            qkv.view(batch_size, new, heads + 2 * kv_heads, -1).transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        )
        if turned > 0:
            assert halves and not pairs, "the f32 kernel turns pairs wrongly"
            angles = torch.arange(self.tokens - new, self.tokens)[:, None] / base ** (
                torch.arange(0, turned, 2) / turned
            )
            for x in (q, k):
                z = torch.complex(*x[..., :turned].chunk(2, -1)) * torch.polar(torch.ones(()), angles)
                x[..., :turned] = torch.cat([z.real, z.imag], -1)
        both = torch.stack([k, v]).repeat_interleave(heads // kv_heads, 2)
        k, v = self.caches[layer] = both if self.tokens == new else torch.cat([self.caches[layer], both], 3)
        weights = self.softmax(q @ k.mT, mask, alibi, causal and new > 1, False, False, 0, False, factor**2, 0, 1)
        self.tokens += layer == layers - 1
        return (weights @ v).transpose(1, 2).flatten(2), k, v

    def mlp_gemm(self, attention, residual, attention_bias, up, down, bias, gamma, beta, eps, _, sequential, *rest):
        normed = F.layer_norm(residual + sequential * (attention + attention_bias), gamma.shape, gamma, beta, eps)
        intermediate = normed @ up + bias
        return (intermediate.relu() if rest[3] == RELU else F.gelu(intermediate, approximate="tanh")) @ down, normed

    def rms_mlp_gemm(self, attention, residual, both, down, gamma, eps, *rest):
        up, gate = (F.rms_norm(residual.add_(attention), gamma.shape, gamma, eps) @ both).chunk(2, -1)
        gate = F.gelu(gate) if rest[3] == GATED_GELU else F.silu(gate)
        return (up * gate) @ down, residual

    def fused_gemm_gelu(self, normed, up, scale, bias, down, *_):
        return F.gelu(normed @ up + bias, approximate="tanh") @ down

    def residual_add_bias(self, update, residual, attention, attention_bias, bias, tp_size, sequential, add, pre_norm):
        if not sequential:
            residual.copy_(update + attention + (residual + bias + add * attention_bias) / tp_size)
        elif pre_norm:
            residual.copy_(update + (residual + attention + attention_bias + bias) / tp_size)
        else:
            residual.add_(update + bias)
