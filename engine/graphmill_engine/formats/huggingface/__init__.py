"""A Hugging Face folder as one graph: its ONNX model, with the preparation in front and the decoding behind.

`files` finds and reads the folder's files, `assembly` puts nodes around a `Call`, and `reading` lists the kinds of
model. Only JSON and ONNX files are opened, so nothing in a folder is ever run as code.
"""
