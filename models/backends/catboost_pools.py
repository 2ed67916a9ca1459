"""A model's input as a CatBoost `Pool`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankstream.features.runtime.encoder import Encoder, ModelInput

_LIST_ROWS = 400
"""Up to here, lists cost less than making and reading a DataFrame."""


def pool_of(encoder: Encoder, inputs: ModelInput, named: bool, **options: Any) -> Any:
    """The pool of some inputs. Columns that are not `named` are taken by position, which is cheaper."""
    import catboost

    if not (encoder.text or encoder.embedding):
        data = catboost.FeaturesData(
            inputs.numbers if encoder.number_names else None,
            inputs.categories if encoder.categorical else None,
            encoder.number_names if named and encoder.number_names else None,
            encoder.categorical if named and encoder.categorical else None,
        )
        return catboost.Pool(data, **options)
    # FeaturesData, which is several times faster, takes no text or embeddings.
    if len(inputs.numbers) <= _LIST_ROWS:
        return _pool_from_lists(encoder, inputs, **options)
    return pool_from_frame(encoder, inputs, None, **options)


def pool_from_frame(encoder: Encoder, inputs: ModelInput, order: Sequence[str] | None, **options: Any) -> Any:
    """The same with named columns, in this order if one is given."""
    import catboost
    import pandas

    columns: dict[str, Any] = dict(zip(encoder.number_names, inputs.numbers.T, strict=True))
    for names, values in ((encoder.categorical, inputs.categories), (encoder.text, inputs.texts)):
        columns |= {name: pandas.Series(values[:, i], dtype=object) for i, name in enumerate(names)}
    columns |= {name: list(rows) for name, rows in zip(encoder.embedding, inputs.embeddings, strict=True)}
    return catboost.Pool(
        pandas.DataFrame({name: columns[name] for name in order or columns}),
        cat_features=encoder.categorical,
        text_features=encoder.text,
        embedding_features=encoder.embedding,
        **options,
    )


def _pool_from_lists(encoder: Encoder, inputs: ModelInput, **options: Any) -> Any:
    import catboost

    embeddings = map(np.array, inputs.embeddings)  # CatBoost refuses read-only ones here.
    parts = zip(inputs.numbers.tolist(), inputs.categories.tolist(), inputs.texts.tolist(), *embeddings, strict=True)
    return catboost.Pool(
        [[*numbers, *categories, *texts, *vectors] for numbers, categories, texts, *vectors in parts],
        feature_names=[*encoder.number_names, *encoder.categorical, *encoder.text, *encoder.embedding],
        cat_features=encoder.categorical,
        text_features=encoder.text,
        embedding_features=encoder.embedding,
        **options,
    )
