"""Exports a model that uses `map` to ONNX, and runs it at other row counts. Writes scorer.onnx."""

import onnxruntime
import torch
from torch._higher_order_ops import map

import lowerkit


class Scorer(torch.nn.Module):
    """Scores each document against a query, and runs the costly head only on those that match."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 1)

    def score(self, document: torch.Tensor, query: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = self.encoder(document)
        match = encoded @ query
        rank = torch.cond(match > 0, lambda: self.head(encoded * query), lambda: match.new_zeros(1))
        return {"match": match, "rank": rank}

    def forward(self, documents: torch.Tensor, query: torch.Tensor) -> dict[str, torch.Tensor]:
        return map(self.score, documents, query)


def main() -> None:
    torch.manual_seed(0)
    lowerkit.patch("map")
    model, query = Scorer().eval(), torch.randn(8)
    torch.onnx.export(
        model,
        (torch.randn(3, 8), query),
        "scorer.onnx",
        output_names=["match", "rank"],
        dynamic_shapes={"documents": {0: "count"}, "query": None},
        verbose=False,
    )
    session = onnxruntime.InferenceSession("scorer.onnx")
    for count in (1, 50):
        documents = torch.randn(count, 8)
        outputs = session.run(None, {"documents": documents.numpy(), "query": query.numpy()})
        expected = list(model(documents, query).values())
        torch.testing.assert_close([torch.from_numpy(output) for output in outputs], expected)
        print(f"{count} documents: onnxruntime agrees with eager")


if __name__ == "__main__":
    main()
