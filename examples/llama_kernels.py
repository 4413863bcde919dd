"""minphi's kernels in the Llama of Hugging Face's transformers. Copy this file, and then:

patch_llama()
optimizer = AdamW(model.parameters(), lr=1e-3)
next_token_loss(model, tokens).backward()
optimizer.step()
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers.models.llama import modeling_llama as llama

import minphi as mp
from minphi import row


@mp.rowwise
def rotary(x: float, cos: float, sin: float) -> float:
    """A row is a pair of features, which turn by an angle."""
    first = row.sum(x if row.index() == 0 else 0.0)
    second = row.sum(x if row.index() == 1 else 0.0)
    return x * cos + (-second if row.index() == 0 else first) * sin


def apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Feature i is paired with the one that is half a head further on."""
    cos, sin = (angles.unflatten(-1, (1, 2, -1)) for angles in (cos, sin))
    pairs = (x.transpose(1, 2).unflatten(-1, (2, -1)) for x in (q, k))
    return [rotary(x, cos, sin, axis=-2).flatten(-2).transpose(1, 2) for x in pairs]


def rms_norm(norm: llama.LlamaRMSNorm, x: Tensor) -> Tensor:
    return mp.rms_norm(x, norm.weight, norm.variance_epsilon)


def swiglu(mlp: llama.LlamaMLP, x: Tensor) -> Tensor:
    if (activation := mlp.config.hidden_act) != "silu":
        raise ValueError(f"swiglu: hidden_act is {activation!r}; write a formula for that")
    return mlp.down_proj(mp.swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def patch_llama() -> None:
    """For every Llama in this process."""
    llama.apply_rotary_pos_emb = apply_rotary
    llama.LlamaRMSNorm.forward, llama.LlamaMLP.forward = rms_norm, swiglu


def next_token_loss(model: llama.LlamaForCausalLM, tokens: Tensor, chunk: int = 4096) -> Tensor:
    """The logits' gradient is as large as they are, so it is made a chunk of tokens at a time."""
    hidden = model.model(tokens, use_cache=False).last_hidden_state.flatten(0, 1)
    labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    chunks = zip(hidden.split(chunk), labels.split(chunk), strict=True)
    total = sum(mp.cross_entropy(model.lm_head(x), label).sum() for x, label in chunks)
    return total / tokens[:, 1:].numel()


class AdamW(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            states = [self.state[p] for p in params]
            for p, state in zip(params, states, strict=True):
                if not state:
                    state.update(moment1=torch.zeros_like(p), moment2=torch.zeros_like(p), step=0.0)
                state["step"] += 1
            kept = ([state[name] for state in states] for name in ("moment1", "moment2", "step"))
            options = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
            mp.foreach(mp.adamw_, params, [p.grad for p in params], *kept, *options)
        return loss
