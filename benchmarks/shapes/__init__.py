"""Logs of other shapes than single, untyped events, each with its protocol and its rivals."""
