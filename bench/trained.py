"""A trained language model's head, with its hidden states on real text.

The first use downloads the model, which takes `transformers` and `torch`, and keeps the arrays in a
file beside this one. `python -m bench.trained` does only that.
"""

import importlib.util
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np

NAME = "SmolLM2"
SEQUENCES, LENGTH = 8, 1024
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILE = Path(__file__).with_name("trained.npz")


def is_available() -> bool:
    return _FILE.exists() or all(map(importlib.util.find_spec, ("transformers", "torch")))


def load() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The hidden states and the `[H, V]` weight in bfloat16, and the next tokens."""
    if not _FILE.exists():
        _write()
    with np.load(_FILE) as file:
        return file["hidden"].view(jnp.bfloat16), file["weight"].view(jnp.bfloat16), file["labels"]


def _write() -> None:
    """The text is the Python language reference, which comes with Python for `help()`."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    ids = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    tokens = torch.tensor(ids[: SEQUENCES * (LENGTH + 1)]).reshape(SEQUENCES, -1)
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        hidden, weight = (
            x.bfloat16().contiguous().view(torch.int16).numpy()
            for x in (states, model.lm_head.weight.T)
        )
    np.savez_compressed(_FILE, hidden=hidden, weight=weight, labels=tokens[:, 1:].int().numpy())


if __name__ == "__main__":
    load()
