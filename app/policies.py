"""Business rules, for `Algorithm(..., policies=[...])`."""

from rankstream.models.slate.rules import Adjust, AtMost, Boost, Diversify, Filter, Pin

__all__ = ["Adjust", "AtMost", "Boost", "Diversify", "Filter", "Pin"]
