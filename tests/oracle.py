"""The losses in float64 NumPy, straight from their formulas. Shares no code with jaxloss.

Every function also accepts complex input, so `derivative` needs no formula of its own.
"""

from types import SimpleNamespace

import numpy as np


def wide(x):
    x = np.asarray(x)
    return x if np.iscomplexobj(x) else x.astype(np.float64)


def derivative(f, x):
    """The gradient of a scalar function by complex steps, exact to float64 rounding."""
    x = wide(x)
    out = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        stepped = x.astype(complex)
        stepped[index] += 1e-30j
        out[index] = np.imag(f(stepped)) / 1e-30
    return out


def log_softmax(z, axis):
    z = z - z.real.max(axis, keepdims=True)
    return z - np.log(np.exp(z).sum(axis, keepdims=True))


def tempered(x, temperature, softcap):
    """The final logits. A logit of -inf stays so, which complex arithmetic would make NaN."""
    banned = x.real == -np.inf
    x = np.where(banned, 0, x)
    x = x if softcap is None else softcap * np.tanh(x / softcap)
    return np.where(banned, -np.inf, x / np.asarray(temperature)[..., None])


def if_signed(*weights):
    """NaN if any weight is negative, which a mean cannot divide by, and otherwise 0."""
    return np.nan if any((np.real(x) < 0).any() for x in weights) else 0.0


def dense(
    x,
    labels,
    *,
    kind="logits",
    axis=-1,
    ignore_index=-100,
    mask=True,
    class_mask=True,
    weights=1.0,
    class_weights=None,
    label_smoothing=0.0,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
    num_classes=None,
    reduction="mean",
    normalizer=None,
    gamma=None,
):
    """The loss, the metrics, the softmax and the gradient of the summed result in `x`.

    With `gamma` it is the focal loss, for which `gradient` is None. A row of soft labels that is 0
    in all of its classes is ignored, as a masked row is. A negative weight makes the loss NaN in a
    mean without `normalizer`.
    """
    has = np.moveaxis(np.broadcast_to(class_mask, np.shape(x)), axis, -1)[..., :num_classes] != 0
    x, labels = np.moveaxis(wide(x), axis, -1), np.asarray(labels)
    batch, width = x.shape[:-1], x.shape[-1]
    classes = num_classes or width
    kept = np.broadcast_to(mask, batch).astype(bool) & (has.any(-1) | (classes == 0))
    if np.issubdtype(labels.dtype, np.integer):
        labels = labels.reshape(batch).astype(np.int64)
        kept = kept & (labels != ignore_index)
        y = (labels[..., None] == np.arange(classes)).astype(float)
    else:
        y = np.moveaxis(wide(labels), axis, -1)[..., :classes]
        kept = kept & ((has & (y.real != 0)).any(-1) | (classes == 0))
    x, y = np.where(has, x[..., :classes], 0), np.where(has & kept[..., None], y, 0)
    w = np.ones(classes) if class_weights is None else wide(class_weights)[:classes]

    # An ignored row may hold anything. Its valid logits stay, since it still has a softmax.
    x = np.where(kept[..., None] | ((x.real < np.inf) & (kind == "logits")), x, 1)
    lse, slope, possible = np.zeros(batch), 1.0, has & (x.real != -np.inf)
    if kind == "logits":
        z = np.where(possible, tempered(x, temperature, softcap), -1e300)
        slope = 1 if softcap is None else 1 - np.tanh(np.where(possible, x, 0) / softcap) ** 2
        slope = slope / np.asarray(temperature)[..., None]
        log_p = log_softmax(z, -1)
        lse = np.take_along_axis(z - log_p, z.real.argmax(-1)[..., None], -1)[..., 0] * kept
    elif kind == "probs":
        log_p, slope = np.log(x), 1 / x
    else:
        log_p = x

    log_p = np.where(possible, log_p, 0)
    y = np.where(possible, y, y.real)  # The label of an impossible class gets no gradient.
    p, uniform = np.exp(log_p) * possible, has / np.maximum(has.sum(-1, keepdims=True), 1)
    a = w * ((1 - label_smoothing) * y + label_smoothing * uniform)
    factor = np.where(kept, wide(weights), 0)
    rows = factor * (-(a * log_p).sum(-1) + z_loss * lse**2)
    if gamma is not None:
        miss = (p * (1 - y)).sum(-1)
        rows = rows * np.where(miss == 0, 1, miss) ** gamma
    rows = np.where(kept & ((a.real != 0) & ~possible).any(-1), np.inf, rows)
    share = factor * (1.0 if class_weights is None else (w * y).sum(-1))
    denominator = share.sum() if normalizer is None else normalizer
    denominator = denominator if reduction == "mean" and np.real(denominator) != 0 else 1
    divides = reduction == "mean" and normalizer is None and kept.any()
    spoilt = if_signed(factor, w) if divides else 0

    pull = a.sum(-1) + 2 * z_loss * lse if kind == "logits" else np.zeros(batch)
    gradient = (factor / denominator)[..., None] * (pull[..., None] * p - a) * slope

    def top(array):
        return np.where(has, array.real, -np.inf).argmax(-1)

    def restore(array):
        return np.moveaxis(np.pad(array, [(0, 0)] * len(batch) + [(0, width - classes)]), -1, axis)

    return SimpleNamespace(
        loss=rows if reduction == "none" else rows.sum() / denominator + spoilt,
        gradient=restore(gradient) if gamma is None else None,
        softmax=restore(p),
        entropy=-(p * log_p).sum(-1) * kept,
        loss_sum=rows.sum(),
        nll_sum=(factor * -(w * y * log_p).sum(-1)).sum(),
        weight_sum=share.sum(),
        correct=(share * (top(x) == top(y))).sum(),
    )


def segment_log_softmax(x, ids, count, mask=True):
    x = wide(x)
    out = np.full(x.shape, -np.inf, x.dtype)
    for segment in range(count):
        chosen = (np.asarray(ids) == segment) & mask
        if chosen.any():
            out[chosen] = log_softmax(x[chosen], 0)
    return out


def segment_softmax_vjp(x, ids, count, cotangent, mask=True):
    p = np.exp(segment_log_softmax(x, ids, count, mask))
    gradient = p * cotangent
    for segment in range(count):
        chosen = np.asarray(ids) == segment
        gradient[chosen] -= p[chosen] * gradient[chosen].sum(0)
    return p, gradient


def segment_cross_entropy(x, labels, ids, count, mask=True, reduction="mean", weights=1.0):
    log_p, labels = segment_log_softmax(x, ids, count, mask), wide(labels)
    chosen = [(np.asarray(ids) == segment) & mask for segment in range(count)]
    losses = np.stack([-(labels[c] * log_p[c]).sum(0) for c in chosen])
    weights = wide(weights).reshape(np.shape(weights) + (1,) * (losses.ndim - np.ndim(weights)))
    losses = losses * weights
    shares = np.stack([labels[c].real.sum(0) > 0 for c in chosen]) * weights
    mean = losses.sum() / (shares.sum() if np.real(shares.sum()) else 1) + if_signed(shares)
    return {"none": losses, "sum": losses.sum(), "mean": mean}[reduction]


def linear(hidden, table, labels, bias=0.0, cotangent=None, **options):
    """`dense` on `hidden @ table.T + bias`, with the gradients in those three."""
    hidden, table = wide(hidden), wide(table)
    result = dense(hidden @ table.T + wide(bias), labels, **options)
    pull = result.gradient if cotangent is None else result.gradient * wide(cotangent)[..., None]
    flat = pull.reshape(-1, len(table))
    result.gradients = pull @ table, flat.T @ hidden.reshape(len(flat), -1), flat.sum(0)
    return result


def final_log_probs(logits, temperature=1.0, softcap=None):
    return log_softmax(tempered(logits, temperature, softcap), -1)


def logsumexp(logits, temperature=1.0, softcap=None):
    z = tempered(logits, temperature, softcap)
    top = z.real.max(-1, keepdims=True)
    return top[..., 0] + np.log(np.exp(z - top).sum(-1))


def entropy(logits, temperature=1.0, softcap=None):
    log_p = final_log_probs(logits, temperature, softcap)
    return -(np.exp(log_p) * np.where(log_p.real == -np.inf, 0, log_p)).sum(-1)


def _between(name, p, q, beta):
    def kl(p, q):
        counts = p != 0
        return (p * np.log(np.where(counts, p, 1) / np.where(counts, q, 1))).sum(-1)

    if name == "js":
        m = beta * p + (1 - beta) * q
        return beta * kl(p, m) + (1 - beta) * kl(q, m)
    return kl(p, q) if name == "kl" else kl(q, p)


def divergence(name, teacher_logits, logits, beta=0.5):
    p, q = (np.exp(log_softmax(wide(z), -1)) for z in (teacher_logits, logits))
    return _between(name, p, q, beta)


def log_probs_at(log_q, ids):
    """Negative ids are empty slots."""
    return np.where(ids >= 0, np.take_along_axis(log_q, ids.clip(0), -1), 0)


def top_k(log_q, logits, k):
    ids = np.argsort(-logits.real, -1, kind="stable")[..., :k]
    return np.take_along_axis(log_q, ids, -1), ids


def top_k_divergence(name, tail, teacher_log_probs, ids, log_q, beta=0.5):
    """0 for a token with only empty slots. The teacher has no tail where the student has none."""
    filled = ids >= 0
    p = np.exp(np.where(filled, wide(teacher_log_probs), -np.inf))
    q = np.exp(log_probs_at(log_q, ids)) * filled
    mass_p, mass_q = (x.sum(-1, keepdims=True) + ~filled.any(-1, keepdims=True) for x in (p, q))
    if tail == "bucket":
        others = (ids[..., None] != np.arange(log_q.shape[-1])).all(-2) & (log_q.real > -np.inf)
        rest = (np.exp(log_q) * others).sum(-1, keepdims=True)
        p = np.concatenate([p, (1 - mass_p) * others.any(-1, keepdims=True)], -1)
        q = np.concatenate([q, rest * filled.any(-1, keepdims=True)], -1)
    else:
        p, q = p / mass_p, q / (mass_q if tail == "renormalize" else 1)
    return _between(name, p, q, beta)
