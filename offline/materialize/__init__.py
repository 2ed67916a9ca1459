"""The computation of features over a log, in which each example sees only its past."""
