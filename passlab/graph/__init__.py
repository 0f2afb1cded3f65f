"""The model over onnx-ir: loading, saving, edits, shapes and provenance."""
