"""Writes MSRD's judgments as one log: the training queries first, and each query's films in a random order.

python examples/search/prepare.py msrd judgments.csv
"""

import sys

import pandas

source, output = sys.argv[1:]
rows = pandas.read_csv(f"{source}/movies-judgments.tsv.gz", sep="\t", dtype=str, keep_default_na=False, quoting=3)
queries = rows.query_id.drop_duplicates().sample(frac=1, random_state=0)
is_test = queries.str[-1].isin(["0", "1"])
order = {query: place for place, query in enumerate([*queries[~is_test], *queries[is_test]])}
rows = rows.sample(frac=1, random_state=0).sort_values("query_id", key=lambda ids: ids.map(order), kind="stable")
rows.to_csv(output, index=False)
print(f"The first {(~is_test).sum()} queries are for training, and the last {is_test.sum()} for the test.")
