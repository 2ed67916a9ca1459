"""Golden requests: made-up requests, with what the code computed for them when their package was built.

A package is loaded only if the code still computes the same. They are a sample, not a proof.
"""
