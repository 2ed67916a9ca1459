"""What stands between the scores and the ranking: business rules, slots and exploration."""
