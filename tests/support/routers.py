"""What NumPy makes of a router."""

import numpy as np

from ferrogemm import Scoring

from .experts import sigmoid

QWEN = {"renormalize": True}
DEEPSEEK_V3 = {"scoring": Scoring.SIGMOID, "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}
DEEPSEEK_V4 = {"scoring": Scoring.SQRT_SOFTPLUS, "renormalize": True, "scale": 1.5}


def choices(
    logits, top_k, correction_bias=None, scoring=Scoring.SOFTMAX, groups=0, top_groups=0, renormalize=False, scale=1
):
    """The ids and the weights, and for each token how near it came to another choice or order."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    scores = {
        Scoring.SOFTMAX: powers / powers.sum(1, keepdims=True),
        Scoring.SIGMOID: sigmoid(logits),
        Scoring.SQRT_SOFTPLUS: np.sqrt(np.logaddexp(0, logits)),
    }[scoring]
    merits, margins = logits if correction_bias is None else scores + correction_bias, np.full(len(logits), np.inf)
    if top_groups < groups:
        in_groups = merits.reshape(len(merits), groups, merits.shape[1] // groups)
        of_groups = np.sort(in_groups)[..., -1 - (correction_bias is not None) :].sum(-1)
        is_open = np.argsort(np.argsort(-of_groups, kind="stable")) < top_groups
        margins = np.diff(np.sort(of_groups))[:, -top_groups]
        merits = np.where(is_open[..., None], in_groups, -1e30).reshape(merits.shape)
    ids = np.argsort(-merits, kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    margins = np.minimum(margins, np.diff(np.sort(merits)[:, -top_k - 1 :]).min(1, initial=np.inf))
    return ids, scale * weights / (weights.sum(1, keepdims=True) + 1e-20 if renormalize else 1), margins


def verify(ids, weights, logits, tolerance=2e-5, **router):
    """Tokens that are too close to call are left out, unless they tie exactly."""
    expected_ids, expected_weights, margins = choices(logits, ids.shape[1], **router)
    is_clear = margins > 1e-5 if router.get("correction_bias") is not None else (margins > 1e-5) | (margins == 0)
    assert is_clear.sum() >= len(logits) // 2
    np.testing.assert_array_equal(ids.bits().view(f"i{ids.bits_type.itemsize}")[is_clear], expected_ids[is_clear])
    np.testing.assert_allclose(weights.values()[is_clear], expected_weights[is_clear], tolerance, 1e-30)
