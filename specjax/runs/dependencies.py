from specjax.runs.parts import dependencies, rendered_fields

__all__ = ["of_part", "rendered_fields"]
of_part = dependencies
