"""From logits to tokens."""

from torch import Tensor, searchsorted

from pppo_megatron.rollout.engine import Sampling


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, by inverting the cumulative distribution at a number in (0, 1].

    One random number a token, where `torch.multinomial` draws one for every entry of the vocabulary. It also
    makes a row's sample independent of which other rows are in the batch.
    """
    logits = logits.float()
    probs = (logits if sampling.temperature == 1 else logits / sampling.temperature).softmax(-1)
    weights, order = probs, None
    if sampling.top_k or sampling.top_p < 1:
        weights, order = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1]))
        ahead = weights.cumsum(-1) - weights
        weights = weights * (ahead < sampling.top_p * weights.sum(-1, keepdim=True))
    cumulative = weights.cumsum(-1)
    tokens = searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:]).clamp_(max=weights.shape[1] - 1)
    if order is not None:
        tokens = order.gather(1, tokens)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()
