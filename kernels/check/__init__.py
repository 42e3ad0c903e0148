"""How "auto" finds the heads for which fp16 was not enough.

Every pass runs on fp16 first. A small kernel then sets the `noise` that rounding must have left in each head's results
against their `norms`, and raises the head's flag where it is too large. The hi + lo variant, launched next, computes
those heads again. docs/precision.md derives the rule.
"""
