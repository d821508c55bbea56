"""ONNX export and split inference."""
