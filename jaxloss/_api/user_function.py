"""Checks a function that the caller passes to the fused head, and what it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class UserFunction:
    """The caller's function of one token, as one from arrays to a list of scalars.

    Those are the loss and then the leaves of any aux, with booleans as integers so that devices
    can add them. `pattern` names its arguments, with None for those that are None.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        pattern: Sequence[str | None],
        dtype: np.dtype,
        has_aux: bool,
    ) -> None:
        self.name, self.function, self.pattern = name, function, pattern
        self.dtype, self.has_aux = dtype, has_aux
        self._types: Any = None  # Of the aux, once the function has been traced.

    def __call__(self, *arrays: Array) -> list[Array]:
        given = iter(arrays)
        try:
            result = self.function(*(name and next(given) for name in self.pattern))
        except TypeError as error:
            called = ", ".join(map(str, self.pattern))
            error.add_note(f"jaxloss called {self.name}({called}) on one token's traced values.")
            raise
        except Exception as error:
            if type(error).__name__ == "ShardingTypeError":  # JAX does not export the class.
                error.add_note(
                    f"{self.name} gets unsplit arrays from jaxloss. Before the call, replicate any "
                    "that it closes over: x = jax.sharding.reshard(x, jax.P())."
                )
            raise
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.has_aux and not is_pair:
            raise TypeError(
                f"with has_aux=True, {self.name} must return a pair (loss, aux), "
                f"got {type(result).__name__}"
            )
        loss, aux = result if self.has_aux else (result, None)
        hint = "; to return (loss, aux), pass has_aux=True" * (is_pair and not self.has_aux)
        loss = self._scalar("", loss, hint).astype(self.dtype)
        aux = jax.tree.map_with_path(
            lambda path, x: self._scalar(f" as aux{jax.tree_util.keystr(path)}", x), aux
        )
        self._types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), aux)
        leaves = (x.astype(jnp.int32) if x.dtype == bool else x for x in jax.tree.leaves(aux))
        return [loss, *map(lax.stop_gradient, leaves)]

    def aux_from(self, leaves: Sequence[Array]) -> Any:
        """The aux in the caller's structure and types."""
        aux = jax.tree.unflatten(jax.tree.structure(self._types), leaves)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), aux, self._types)

    def _scalar(self, where: str, x: Any, hint: str = "") -> Array:
        numeric = isinstance(x, Array | np.ndarray | np.generic | float | int)
        if not numeric or jnp.iscomplexobj(x):
            raise TypeError(
                f"{self.name} must return one real scalar{where}, got {type(x).__name__}{hint}"
            )
        if jnp.ndim(x):
            raise ValueError(
                f"{self.name} must return a scalar for one token{where}, got shape {jnp.shape(x)}; "
                "pass arrays that have a value for each token as token_args"
            )
        return jnp.asarray(x)


def check_callable(name: str, function: Any) -> None:
    if not callable(function):
        got = type(function).__name__
        raise TypeError(f"the first argument, {name}, must be a function; got {got}")


def names_of(token_args: Sequence[Any]) -> list[str | None]:
    return [None if x is None else f"token_args[{i}]" for i, x in enumerate(token_args)]
