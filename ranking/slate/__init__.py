"""The slate, which is the ranking that is shown: rules, slots and exploration."""
