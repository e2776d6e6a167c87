"""The values that the string options take, for annotating code that passes them on."""

from typing import Literal, TypeAlias

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Implementation: TypeAlias = Literal["xla", "mosaic_gpu", "autodiff"]
PortableImplementation: TypeAlias = Literal["xla", "autodiff"]  # Of functions without a kernel.
Schedule: TypeAlias = Literal["stored", "fast", "lean"]
WeightLayout: TypeAlias = Literal["vh", "hv"]
Divergence: TypeAlias = Literal["kl", "reverse_kl", "js"]
Tail: TypeAlias = Literal["bucket", "renormalize", "zero"]
