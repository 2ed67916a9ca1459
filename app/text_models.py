"""The built-ins that run a text model in ONNX at request time. They need `pip install 'rankstream[embed]'`."""

from rankstream.models.text.built_ins import cross_encoder, sentence_embedding

__all__ = ["cross_encoder", "sentence_embedding"]
