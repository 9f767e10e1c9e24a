"""DTensor's sharding propagation. Its modules are imported on first use."""

from typing import Any

from gradsmith.internals.compatibility import import_private_name


def key_cache_on_all_arguments(overload: Any, keywords: list[str]) -> None:
    """Make every argument of `overload` a part of the key of the propagation cache.

    `register_sharding` omits the attributes that precede the first integer, so a call
    would reuse the output shapes and dtypes of a call with another flag or dtype.
    """
    schema_infos = import_private_name(
        "torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator.op_to_schema_info"
    )
    make_schema_info = import_private_name(
        "torch.distributed.tensor._op_schema.RuntimeSchemaInfo"
    )
    schema_infos[overload] = make_schema_info(0, keywords or None, needs_pytree=True)
