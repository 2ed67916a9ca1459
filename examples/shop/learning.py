"""The same shop, starting from nothing: it explores, so that its own log can train it."""

from rankstream import Algorithm, CatBoost
from rankstream.demo.shop.algorithm import graph

algorithm = Algorithm(
    "shop",
    version="1",
    features=graph,
    model=CatBoost("Logloss", iterations=150, learning_rate=0.1, depth=4),
    hyperparameters={"exploration.policy": "epsilon-greedy", "exploration.epsilon": 0.15},
)
