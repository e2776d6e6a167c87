"""Says what to install when an optional dependency is missing."""

import importlib.util


def require(user: str, extra: str, *modules: str) -> None:
    """Raises unless `modules`, which `user` gets from `extra`, are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f"{user} needs {module}, which is in the {extra} extra; "
                f'in a clone of jaxloss, run pip install ".[{extra}]"',
                name=module,
            )
