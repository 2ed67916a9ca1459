"""Runs `train` or `backtest` as a SageMaker training job."""
