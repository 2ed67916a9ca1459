"""Trains a PyTorch model for each label, and saves it as ONNX: train.py DIR"""

import sys
from pathlib import Path

import torch

import rankstream

folder = Path(sys.argv[1])
torch.manual_seed(0)
for name in ("clicked", "favoured"):
    whole = rankstream.dataset(Path(__file__).with_name("algorithm.py"), folder, name)
    parts = whole.split(0.2, "stratified", seed=40)
    training, test = (part.complete("vector").to_torch() for part in parts)

    network = torch.nn.Sequential(torch.nn.Linear(3 * 384, 1), torch.nn.Sigmoid())
    optimiser = torch.optim.AdamW(network.parameters(), lr=0.02)
    for _ in range(20):
        for vectors, labels in torch.utils.data.DataLoader(training, batch_size=32, shuffle=True):
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy(network(vectors), labels).backward()
            optimiser.step()

    vectors, labels = test[:]
    right = ((network.eval()(vectors) > 0.5) == labels).float().mean()
    dropped = len(whole) - len(training) - len(test)
    print(f"{name}: {len(whole)} articles, {dropped} dropped for a missing embedding; {right:.0%} of {len(test)} right")
    options = {"dynamic_shapes": [{0: torch.export.Dim("rows")}], "external_data": False, "verbose": False}
    torch.onnx.export(network, (vectors,), folder / f"{name}.onnx", dynamo=True, **options)
