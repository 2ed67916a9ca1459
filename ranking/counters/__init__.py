"""What workers and the offline commands share of live counters: the join of events, and a counter's rows."""
