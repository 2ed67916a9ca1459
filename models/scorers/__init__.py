"""CatBoost, ONNX Runtime and plain functions, behind one interface."""
